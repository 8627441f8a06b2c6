"""Decisions a second from raw features: python -m benchmarks.serving [--features 64]"""

import argparse
import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import pipeline
from pipeline.serving.decider import Decider, policy_folder

BATCH = 4096


def trained(folder, features, hidden):
    """A DQN over four actions, on numbers and one category. Returns its folder and some requests."""
    random = np.random.default_rng(0)
    requests = pd.DataFrame(random.normal(size=(BATCH, features - 1))).add_prefix("x")
    requests["plan"] = random.choice(["free", "trial", "paid"], BATCH)
    logs = requests.assign(action=random.choice([*"abcd"], BATCH), reward=random.normal(size=BATCH), propensity=0.25)
    pq.write_table(pa.Table.from_pandas(logs), folder / "logs.parquet")
    mapping = {"state": "*", "action": "action", "reward": "reward", "propensity": "propensity"}
    train = {"workers": 0, "steps": 10, "candidates": [{"name": "dqn", "algorithm": "dqn", "hidden": hidden}]}
    config = {"name": "serving", "output": folder, "logs": {"path": str(folder / "logs.parquet"), **mapping}}
    return policy_folder(Path(pipeline.run(config | {"train": train})["policies"][0]["model"])), requests


def seconds(work, times, clock):
    """The median."""
    taken = []
    for _ in range(times):
        started = clock()
        work()
        taken.append(clock() - started)
    return np.median(taken)


def measure(model, frame):
    records = frame.to_dict("records")
    gc.freeze()  # A server would not hold all that training has imported.
    for title, threads, clock in [("One core, by CPU time", 1, time.thread_time), ("Every core", 0, time.perf_counter)]:
        decide = Decider(model, threads=threads).decide
        print(f"{title}\n  one decision {1e3 * seconds(partial(decide, records[:1]), 2000, clock):.3f} ms")
        for name, requests in {"dicts": records, "a data frame": frame}.items():
            print(f"  {BATCH} from {name}: {BATCH / seconds(partial(decide, requests), 20, clock):,.0f} a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=64)
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 256])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(*trained(Path(scratch), arguments.features, arguments.hidden))


if __name__ == "__main__":
    main()
