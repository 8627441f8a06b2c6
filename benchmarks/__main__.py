"""Every speed figure, beside its peers. Leave the machine otherwise idle."""

import subprocess
import sys

import torch

from benchmarks.problems import DATA

PARTS = ["update_rate cpu", "update_rate workers", "data_rate", "commands", "serving", "nights", "scale sizes"]
PARTS += ["verdict 0 1 2", "scale rotating"] * (DATA / "icu_sepsis").exists()

for part in PARTS + ["gpu"] * torch.cuda.is_available():
    print(f"\n# python -m benchmarks.{part}", flush=True)
    subprocess.run([sys.executable, "-m", *f"benchmarks.{part}".split()], check=True)
