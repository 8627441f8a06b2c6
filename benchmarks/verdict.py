"""Logs to a verdict on 50,000 ICU-Sepsis episodes: the time to reach the best value that d3rlpy gets, with its FQE.

python -m benchmarks.verdict [SEED ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

from benchmarks import problems
from benchmarks.as_logs import gap_closed, served, write_logs
from benchmarks.machine import policyloop
from benchmarks.no_tuning import peer_arrays, peer_settings
from benchmarks.peers import run_peer

STEPS, EVERY, FQE_STEPS = 10_000, 1000, 5000
RUNS = {"the defaults": [], "500 steps, no Ray": ["train.steps=500", "train.workers=0"]}


def theirs(world, rows, seed):
    """It gets its best settings and arrays in memory, and is stopped at its best step, all by the true value."""
    config, settings, _ = peer_settings(world, rows)["alpha 0.01"]
    options = {"steps": STEPS, "every": EVERY, "fqe_steps": FQE_STEPS, "choices": rows.allowed.shape[1]}
    found = run_peer("d3rlpy", "race", peer_arrays(world, rows), config=config, settings=settings, seed=seed, **options)
    seconds, policies = zip(*((at, world.greedy(np.array(values))) for at, values in found["points"]), strict=True)
    gaps = list(map(gap_closed(world), policies))
    error = world.start @ (policies[-1] * found["fqe"]).sum(1) - world.value(policies[-1])
    total, way = seconds[np.argmax(gaps)] + found["fqe_seconds"], dict(zip(map(round, seconds), gaps, strict=True))
    print(f"d3rlpy: {max(gaps)}% after {total:.0f} s; its FQE took {found['fqe_seconds']:.0f}, and erred {error:+.3f}")
    print(f"  before FQE, by the second: {way}", flush=True)
    return total


def ours(world, rows, seed, peer_seconds):
    with tempfile.TemporaryDirectory() as folder:
        logs, config = write_logs(rows, Path(folder, "logs.parquet")), Path(folder, "config.yaml")
        config.write_text(yaml.safe_dump({"name": "verdict", "gamma": 1, "seed": seed, "logs": logs}))
        for index, (name, overrides) in enumerate(RUNS.items()):
            run = policyloop("run", config, f"output=run-{index}", *overrides, "--json")
            (chosen,) = (policy for policy in run.result["policies"] if policy["name"] == run.result["chosen"])
            policy = served(world, chosen["model"])
            error = chosen["estimate"]["value"] - world.value(policy)
            print(
                f"{name}: {gap_closed(world)(policy)}% after {run.seconds:.0f} s, {peer_seconds / run.seconds:.1f}x "
                f"sooner; its estimate erred by {error:+.3f}; {run.result['seconds']}",
                flush=True,
            )


if __name__ == "__main__":
    sepsis = problems.sepsis()
    for number in map(int, sys.argv[1:] or [0]):
        logged = sepsis.draw(50_000, number)
        ours(sepsis, logged, number, theirs(sepsis, logged, number))
