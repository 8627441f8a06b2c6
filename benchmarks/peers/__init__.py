"""Scripts that run in a peer's own environment. They take an .npz of arrays and JSON options, and print JSON."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
# Each gets the torch that we run, so that only the peer differs.
PACKAGES = {"d3rlpy": ["d3rlpy==2.8.1"], "rllib": ["ray[rllib]==2.55.1"]}


def python_of(peer):
    """$<PEER>_PYTHON, or else that of .venv-<peer>, which is made if it is missing."""
    venv = HERE.parents[1] / f".venv-{peer}"
    if python := os.environ.get(f"{peer.upper()}_PYTHON"):
        return python
    if peer in PACKAGES and not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([venv / "bin" / "pip", "install", "--quiet", torch, *PACKAGES[peer]], check=True)
        (venv / "installed").touch()
    return venv / "bin" / "python"


def run_peer(peer, task, arrays, **options):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/arrays.npz", **arrays)
        command = [python_of(peer), HERE / f"with_{peer}.py", task, json.dumps(options)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{peer} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
