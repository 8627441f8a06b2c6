"""Time and memory of a command and of all that it starts, and logs of any size to run it on."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq


class Watched(NamedTuple):
    seconds: float
    cpu: Counter  # Seconds, by role.
    megabytes: Counter  # By role, the peak of its largest process; and under "all", the peak of their sum.
    printed: str
    said: str

    @property
    def result(self):
        return json.loads(self.printed)


def _role(process, main):
    title = " ".join(process.cmdline())
    roles = {"driver": process == main, "Spark": process.name() == "java", "worker": title.startswith("ray::")}
    return next((name for name, holds in roles.items() if holds), "other")


def watched(*arguments, status=0, cap_mb=np.inf):
    """Runs Python afresh. It is killed if its processes together hold more than the cap, less what they share."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    started, cpu, peaks = time.monotonic(), {}, Counter()
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as said:
        command = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=printed, stderr=said, env=environment)
        main = psutil.Process(command.pid)
        while command.poll() is None:
            family, held = [], 0
            with suppress(psutil.Error):
                family = [main, *main.children(recursive=True)]
            for process in family:
                with suppress(psutil.Error):
                    role, memory = _role(process, main), process.memory_info()
                    cpu[process.pid] = role, sum(process.cpu_times()[:2])
                    held += (own := memory.rss - memory.shared >> 20)
                    peaks |= {role: own, "all": held}
            for process in family if held > cap_mb else ():
                with suppress(psutil.Error):
                    process.kill()
            with suppress(subprocess.TimeoutExpired):
                command.wait(0.25)
        seconds = time.monotonic() - started
        texts = [Path(f"/dev/fd/{file.fileno()}").read_text() for file in (printed, said)]
    if command.returncode != status:
        raise SystemExit(f"{arguments} ended with {command.returncode}, at {dict(peaks)} MB:\n{texts[1][-2000:]}")
    return Watched(seconds, sum((Counter({role: used}) for role, used in cpu.values()), Counter()), peaks, *texts)


def policyloop(*arguments, **options):
    return watched("-m", "jobs.cli", *arguments, **options)


def write_logs(file, rows, first_episode=0, day=0, features=64, length=10, actions=4):
    """Shuffled rows of short episodes, of which one in a hundred goes on after midnight."""
    random = np.random.default_rng(first_episode)
    index = random.permutation(rows)
    episode, step = first_episode + index // length, index % length
    begins = np.where(episode % 100 == 0, 86_395, episode % 86_000)
    state = random.standard_normal(rows * features, np.float32)
    action = random.integers(actions, size=rows)
    table = {
        "episode": episode,
        "step": step,
        "at": (np.datetime64("2025-01-01", "s") + day * 86_400 + begins + step).astype("M8[us]"),
        "state": pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * features, state),
        "action": action,
        "reward": (action % 4 - 1.5) * state[::features] + random.normal(size=rows),
        "propensity": np.full(rows, 1 / actions),
        "terminal": step == length - 1,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), file, row_group_size=125_000, use_dictionary=False)


CONFIG = """name: benchmark
logs: {path: logs, episode: episode, order: step, state: state, action: action, reward: reward,
       propensity: propensity, terminal: terminal}
"""
