"""Updates a second beside d3rlpy: 256x256 networks, 64 features, 200,000 transitions, batch sampling included.

python -m benchmarks.update_rate cpu|cuda [ALGORITHM ...]

It needs only torch, NumPy and SciPy, so it runs on a bare GPU machine.
"""

import sys
import time

import numpy as np
import torch

from benchmarks.peers import run_peer
from pipeline.algorithms import ALGORITHMS
from pipeline.core.transitions import Discounting
from pipeline.schema import Feature, Field, Layout, Rows
from pipeline.training.learner import CHUNK, Learner, Schedule, build
from pipeline.training.pool import Pool, describe

N, FEATURES, CHOICES, DIMENSIONS = 200_000, 64, 16, 6
# Ours: the config class in d3rlpy, and whether actions are continuous.
PEERS = {
    "dqn": ("DoubleDQNConfig", False),
    "bc": ("DiscreteBCConfig", False),
    "bcq": ("DiscreteBCQConfig", False),
    "cql": ("DiscreteCQLConfig", False),
    "iql": ("IQLConfig", True),
    "crr": ("CRRConfig", True),
    "sac": ("SACConfig", True),
    "td3": ("TD3Config", True),
    "td3_bc": ("TD3PlusBCConfig", True),
}


def logs(continuous):
    random, choices = np.random.default_rng(0), 0 if continuous else CHOICES
    rows = Rows(
        state=random.standard_normal((N, FEATURES), np.float32),
        action=random.uniform(-1, 1, (N, DIMENSIONS)).astype(np.float32)
        if continuous
        else random.integers(CHOICES, size=N),
        acted=np.ones(N, bool),
        allowed=np.ones((N, choices), bool),
        candidates=np.zeros((N, choices, 0), np.float32),
        propensity=np.ones(N),
        outcome=random.standard_normal((N, 1), np.float32),
        time=np.arange(N) % 100.0,
        ending=(np.arange(N) % 100 == 99).astype(np.int8),
    )
    actions = (
        {"kind": "continuous", "low": (-1.0,) * DIMENSIONS, "high": (1.0,) * DIMENSIONS}
        if continuous
        else {"kind": "discrete", "choices": CHOICES}
    )
    state = {
        "state": tuple(Field((i,)) for i in range(FEATURES)),
        "state_features": tuple(Feature(i, "continuous") for i in range(FEATURES)),
    }
    return rows, Layout(**state, **actions)


def our_rate(name, rows, layout, batch_size, device, seconds):
    (form,) = (form for form in ALGORITHMS[name] if layout.kind in form.kinds)
    problem = describe(layout, rows, Discounting(0.99))
    learner = Learner(
        build(form, form.Settings(), problem, 0),
        Schedule(steps=10**9, batch_size=batch_size, discounting=Discounting(0.99)),
        device,
    )
    learner.use(Pool(rows, layout, problem, device))
    rates = []
    for _ in range(4):  # The first warms up, and captures the graph.
        first, start = learner.step, time.perf_counter()
        while time.perf_counter() - start < seconds / 3:
            learner.advance(learner.step + CHUNK * (10 if device.type == "cuda" else 1))
            learner.take_losses()
        rates.append((learner.step - first) / (time.perf_counter() - start))
    return float(np.median(rates[1:]))


def main(device, *names, seconds=3):
    if device == "cuda":
        torch.set_float32_matmul_precision("high")
    for name in names or PEERS:
        config, continuous = PEERS[name]
        rows, layout = logs(continuous)
        arrays = {
            "state": rows.state,
            "action": rows.action,
            "reward": rows.outcome[:, 0],
            "terminal": rows.ending,
            "timeout": 0 * rows.ending,
        }
        for batch_size in (256, 4096):
            ours = our_rate(name, rows, layout, batch_size, torch.device(device), seconds)
            options = {"config": config, "batch_size": batch_size, "device": device, "seconds": seconds}
            theirs = max(
                run_peer("d3rlpy", "rate", arrays, compiled=mode, **options) for mode in {False, device == "cuda"}
            )
            print(
                f"{name}, batch {batch_size}: {ours:,.0f} here, {theirs:,.1f} in d3rlpy, {ours / theirs:.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
