"""Timing that also counts the processes that the work starts."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq


def timed(*arguments):
    """Runs Python afresh. Returns its wall seconds, and the CPU seconds of all that it started."""
    started, cpu = time.monotonic(), {}
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, env=environment)
    while process.poll() is None:
        try:
            cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)]}
        except psutil.Error:
            continue
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{arguments} failed")
    return time.monotonic() - started, sum(cpu.values())


def write_logs(file, rows, first_episode=0, day=0, features=64, length=10):
    """Shuffled rows of short episodes, of which one in a hundred goes on after midnight."""
    random = np.random.default_rng(first_episode)
    index = random.permutation(rows)
    episode, step = first_episode + index // length, index % length
    begins = np.where(episode % 100 == 0, 86_395, episode % 86_000)
    state = random.normal(size=rows * features).astype(np.float32)
    table = {
        "episode": episode,
        "step": step,
        "at": (np.datetime64("2025-01-01", "s") + day * 86_400 + begins + step).astype("M8[us]"),
        "state": pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * features, state),
        "action": random.integers(4, size=rows),
        "reward": random.normal(size=rows),
        "propensity": np.full(rows, 0.25),
        "terminal": step == length - 1,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), file, row_group_size=125_000, use_dictionary=False)


CONFIG = """name: benchmark
logs: {path: logs, episode: episode, order: step, state: state, action: action, reward: reward,
       propensity: propensity, terminal: terminal}
"""
