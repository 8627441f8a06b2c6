"""Under a memory cap: logs past each limit are refused quickly, and awkward ones within them run with the defaults.

python -m benchmarks.limits [CASE ...]
"""

import json
import sys
import tempfile
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.machine import CONFIG, policyloop, write_logs

CAP_MB = 4096


def as_json(rows):
    def write(folder):
        usual = {"episode": 0, "step": 0, "state": 0.5, "action": 0, "reward": 1, "propensity": 0.5, "terminal": True}
        with (folder / "a.jsonl").open("w") as file:
            file.writelines(json.dumps(usual | row) + "\n" for row in rows())

    return write


def as_parquet(rows, **shape):
    return lambda folder: write_logs(folder / "a.parquet", rows, **shape)


def one_long_episode(folder):
    write_logs(folder / "short.parquet", 100_000, features=8)
    write_logs(folder / "long.parquet", 1_000_000, 10**6, features=8, length=1_000_000)


def columns(folder):
    write_logs(file := folder / "a.parquet", 10_000, features=5000)
    table = pq.read_table(file)
    values = table["state"].combine_chunks().flatten().to_numpy().reshape(len(table), -1).T.copy()
    table = reduce(lambda so_far, i: so_far.append_column(f"x{i}", [values[i]]), range(5000), table.drop("state"))
    pq.write_table(table, file)


# What writes the logs, and overrides.
REFUSED = {
    "features": (as_json(lambda: [{"state": [0.5] * 2_000_000}]), []),
    "keys": (as_json(lambda: ({"episode": i, "state": {f"key {i}": 1}} for i in range(1_000_000))), []),
    "actions": (as_parquet(1_000_000, features=1, actions=10**9), []),
    "candidates": (as_json(lambda: [{"offered": [{"x": 1}] * 1_000_000}]), ["logs.allowed=offered"]),
    "episode": (as_parquet(10_000_000, features=1, length=10**7), []),
    "line": (as_json(lambda: [{"state": "x" * (500 << 20)}]), []),
    "nesting": (as_json(lambda: [{"state": reduce(lambda x, _: [x], np.arange(500), 1)}]), []),
}
ACCEPTED = {
    "long_episode": (one_long_episode, []),
    "5000_features": (as_parquet(20_000, features=5000), []),
    "5000_columns": (columns, ["logs.state=x*"]),
    "5000_actions": (as_parquet(50_000, features=8, actions=5000), []),
}


def main(*names):
    for name in names or [*REFUSED, *ACCEPTED]:
        (write, overrides), refused = (REFUSED | ACCEPTED)[name], name in REFUSED
        with tempfile.TemporaryDirectory() as scratch:
            (logs := Path(scratch, "logs")).mkdir()
            write(logs)
            (config := Path(scratch, "config.yaml")).write_text(CONFIG)
            run = policyloop("run", config, "train.workers=0", *overrides, "--json", status=2 * refused, cap_mb=CAP_MB)
        outcome = run.said.splitlines()[-1].replace(scratch, "") if refused else run.result["seconds"]
        print(f"{name}: {run.seconds:.0f} s, {run.megabytes['all']:,} MB: {outcome}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
