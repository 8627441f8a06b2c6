"""The share of the gap, from the logging policy to the best one, that a default run closes; and d3rlpy's.

python -m benchmarks.no_tuning policyloop|d3rlpy [PROBLEM ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import pipeline
from benchmarks import problems, simulated
from benchmarks.as_logs import gap_closed, served, write_logs
from benchmarks.peers import run_peer
from pipeline.data.launch import Launch
from pipeline.data.spark import spark_session
from pipeline.schema import Ending

SEEDS = (0, 1, 2)
# A problem, and how many episodes are logged. The last three were written after the defaults were fixed.
PROBLEMS = {
    "sepsis": (problems.sepsis, 50_000),
    "rare_clicks": (lambda: problems.bandit(rarity=5.5), 40_000),
    "parametric": (problems.parametric, 4000),
    "corridor": (problems.corridor, 600),
    "dosing": (simulated.Dosing, 4000),
    "inventory": (problems.inventory, 500),
    "reservoir": (simulated.Reservoir, 250),
    "upkeep": (problems.upkeep, 200),
}


def ours(world, rows, seed):
    closed = gap_closed(world)
    with tempfile.TemporaryDirectory() as folder:
        logs = write_logs(rows, Path(folder, "logs.parquet"))
        config = {"name": "bench", "output": folder, "gamma": world.gamma, "seed": seed, "logs": logs}
        result = pipeline.run(config, ["train.workers=0"])
        gaps = {policy["name"]: closed(served(world, policy["model"])) for policy in result["policies"]}
    return {**gaps, "chosen": result["chosen"], "champion": result["champion"] and result["champion"]["candidate"]}


def peer_arrays(world, rows):
    """It knows nothing of candidates, so their features join the state."""

    def state(rows):
        return np.column_stack(
            [
                rows.state,
                np.where(rows.allowed[..., None], rows.candidates, 0).reshape(len(rows), rows.candidates[0].size),
            ]
        )

    arrays = {"state": state(rows), "action": rows.action, "reward": rows.outcome[:, 0]}
    arrays |= {"terminal": rows.ending == Ending.TERMINAL, "timeout": rows.ending == Ending.TRUNCATED}
    if isinstance(world, problems.Tabular):
        arrays["query"] = state(world.states(np.arange(len(world.start))))
    return {name: values.astype(int if values.dtype.kind == "i" else "f4") for name, values in arrays.items()}


def peer_settings(world, rows):
    """By name: a config class, its settings and the steps."""
    if not isinstance(world, problems.Tabular):
        grid = {
            f"alpha {a}": ("TD3PlusBCConfig", {"alpha": a, "gamma": world.gamma, "tau": 0.05}, 2000) for a in (2.5, 25)
        }
        return {"default": ("TD3PlusBCConfig", {}, 5000), **grid}
    points = [(0.01, 1024, 5000), (0.1, 256, 2000)] if len(rows) > 200_000 else [(0.03, 256, 2000), (0.5, 256, 2000)]
    quick = {"gamma": world.gamma, "learning_rate": 3e-4, "target_update_interval": 100}
    grid = {
        f"alpha {alpha}": ("DiscreteCQLConfig", quick | {"alpha": alpha, "batch_size": batch_size}, steps)
        for alpha, batch_size, steps in points
    }
    return {"default": ("DiscreteCQLConfig", {}, 10_000), **grid}


def theirs(world, rows, seed):
    """Its greedy policy, among the allowed actions and with no exploration."""
    closed, arrays, gaps = gap_closed(world), peer_arrays(world, rows), {}
    for name, (config, settings, steps) in peer_settings(world, rows).items():
        with tempfile.NamedTemporaryFile(suffix=".pt") as keep:
            options = {"config": config, "settings": settings, "steps": steps, "seed": seed, "keep": keep.name}
            values = run_peer("d3rlpy", "learn", arrays, choices=rows.allowed.shape[1], **options)
            gaps[name] = closed(world.greedy(np.array(values)) if values else deterministic(torch.jit.load(keep.name)))
    return gaps


def deterministic(network):
    return lambda state: simulated.gaussians(network(torch.tensor(state)).detach().numpy(), 1e-3)


def measure(run, names):
    for name in names or PROBLEMS:
        make, episodes = PROBLEMS[name]
        world = make()
        for seed in SEEDS:
            rows, started = world.draw(episodes, seed), time.monotonic()
            print(name, seed, json.dumps(run(world, rows, seed)), f"{time.monotonic() - started:.0f} s", flush=True)


def main(side, *names):
    if side == "d3rlpy":
        return measure(theirs, names)
    with tempfile.TemporaryDirectory() as scratch, spark_session(Launch(Path(scratch, "spark.log"))):
        measure(ours, names)


if __name__ == "__main__":
    main(*sys.argv[1:])
