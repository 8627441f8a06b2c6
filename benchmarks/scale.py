"""Time and peak memory by the size of the logs, and the quality of training that does not fit in memory.

python -m benchmarks.scale sizes [MILLIONS ...]
python -m benchmarks.scale rotating
"""

import shutil
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks import machine, problems
from benchmarks.as_logs import gap_closed, served, write_logs
from pipeline import driver
from pipeline.config import load_config
from pipeline.data.launch import Launch
from pipeline.data.spark import spark_session

MILLION = 1_000_000


def sizes(*millions):
    """The default candidates, on 16 features. The least of these sizes fills the pool and the evaluation sample."""
    with tempfile.TemporaryDirectory() as scratch:
        config, logs = Path(scratch, "config.yaml"), Path(scratch, "logs")
        config.write_text(machine.CONFIG)
        for count in map(int, millions or (1, 10, 30)):
            for number in range(len([*logs.glob("*")]), count):
                machine.write_logs(logs / f"{number}.parquet", MILLION, number * MILLION, features=16)
            run = machine.policyloop("run", config, "train.pool_mb=64", "evaluate.max_rows=150000", "--json")
            spent = f"{run.result['seconds']} seconds, of which {run.cpu['driver']:.0f} on a CPU in the driver"
            print(f"{count}M rows: {spent}; peak megabytes {dict(run.megabytes)}", flush=True)
            shutil.rmtree(Path(scratch, "runs"))


def rotating():
    """ICU-Sepsis takes about 100 MB in a pool."""
    world = problems.sepsis()
    with tempfile.TemporaryDirectory() as folder, spark_session(Launch(Path(folder, "spark.log"))):
        logs = write_logs(world.draw(50_000, 0), path := Path(folder, "logs.parquet"))
        for pool_mb, order in ((2048, "episode"), (16, "step"), (16, "action")):
            pd.read_parquet(path).sort_values(order).to_parquet(path)
            config = {"name": "rotating", "output": folder, "gamma": 1, "logs": logs}
            loaded = load_config(config, ["train.workers=0", f"train.pool_mb={pool_mb}"])
            found = driver.run(loaded, "train")["policies"]
            gaps = {policy["name"]: gap_closed(world)(served(world, policy["model"])) for policy in found}
            print(f"a pool of {pool_mb} MB, logs sorted by {order}: {gaps}", flush=True)


if __name__ == "__main__":
    {"sizes": sizes, "rotating": rotating}[sys.argv[1]](*sys.argv[2:])
