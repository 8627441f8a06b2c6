"""Time and peak memory by the size of the logs, and the quality of training that does not fit in memory.

python -m benchmarks.scale sizes [MILLIONS ...]
python -m benchmarks.scale rotating
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import yaml

from benchmarks import problems
from benchmarks.as_logs import gap_closed, served, write_logs
from pipeline import driver
from pipeline.config import load_config
from pipeline.data.spark import spark_session

FEATURES, LENGTH, FILE_ROWS = 8, 10, 1_000_000


def write_million(path, number):
    random, row = np.random.default_rng(number), number * FILE_ROWS + np.arange(FILE_ROWS)
    frame = pd.DataFrame(random.standard_normal((FILE_ROWS, FEATURES), np.float32)).add_prefix("x")
    action = random.integers(4, size=FILE_ROWS)
    reward = (action - 1.5) * frame.x0 + random.normal(size=FILE_ROWS)
    frame.assign(episode=row // LENGTH, step=row % LENGTH, action=action, p=0.25, reward=reward).to_parquet(path)


def role(process, main):
    title = " ".join(process.cmdline())
    roles = {"driver": process == main, "Spark": "java" in process.name(), "worker": title.startswith("ray::")}
    return next((name for name, holds in roles.items() if holds), "other")


def watched(config):
    """The result of the command, and the peak resident megabytes of the largest process in each role."""
    command, peaks = [Path(sys.executable).with_name("policyloop"), "run", config, "--json"], Counter()
    with tempfile.TemporaryFile() as output:
        main = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while main.poll() is None:
            with suppress(psutil.Error):
                for process in (main, *main.children(recursive=True)):
                    peaks |= {role(process, main): process.memory_info().rss >> 20}
            time.sleep(0.2)
        output.seek(0)
        return json.load(output), dict(peaks)


def sizes(*millions):
    """The pool and the evaluation sample are small enough for the least of these to fill them."""
    logs = {"path": "logs", "episode": "episode", "order": "step", "state": "x*", "action": "action"}
    logs |= {"reward": "reward", "propensity": "p", "last_row": "terminal"}
    config = {"name": "scale", "logs": logs, "train": {"pool_mb": 64}, "evaluate": {"max_rows": 150_000}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "logs").mkdir()
        Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
        for count in map(int, millions or (1, 10, 30)):
            for number in range(len(list(Path(folder, "logs").iterdir())), count):
                write_million(Path(folder, "logs", f"{number}.parquet"), number)
            result, peaks = watched(Path(folder, "config.yaml"))
            print(f"{count}M rows: seconds {result['seconds']}, megabytes {peaks}", flush=True)
            shutil.rmtree(Path(folder, "runs"))


def rotating():
    """ICU-Sepsis takes about 100 MB in a pool."""
    world = problems.sepsis()
    with tempfile.TemporaryDirectory() as folder, spark_session(Path(folder, "spark.log")):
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
