"""Updates a second beside the peers: 256x256 networks, 64 features, 200,000 transitions, sampling included.

python -m benchmarks.update_rate cpu|cuda [ALGORITHM ...]
python -m benchmarks.update_rate workers

It needs only torch, NumPy and SciPy, so it runs on a bare GPU machine.
"""

import os
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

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
WITH_RLLIB = ("dqn", "iql", "sac")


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


def learner_on(name, rows, layout, batch_size, device, **options):
    (form,) = (form for form in ALGORITHMS[name] if layout.kind in form.kinds)
    problem, device = describe(layout, rows, Discounting(0.99)), torch.device(device)
    schedule = Schedule(steps=10**9, batch_size=batch_size, discounting=Discounting(0.99))
    learner = Learner(build(form, form.Settings(), problem, 0), schedule, device, **options)
    learner.use(Pool(rows, layout, problem, device))
    return learner


def rate_of(learner):
    rates = []
    for _ in range(4):  # The first warms up, and captures the graph.
        first, start = learner.step, time.perf_counter()
        while time.perf_counter() - start < 1:
            learner.advance(learner.step + CHUNK * (10 if learner.capture else 1))
            learner.take_losses()
        rates.append((learner.step - first) / (time.perf_counter() - start))
    return float(np.median(rates[1:]))


def beside_the_peers(device, *names, rounds=5):
    """We and d3rlpy take turns, since a machine's speed drifts."""
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    for name in names or WITH_RLLIB:
        config, continuous = PEERS[name]
        rows, layout = logs(continuous)
        arrays = {"state": rows.state, "action": rows.action, "reward": rows.outcome[:, 0]}
        arrays |= {"terminal": rows.ending, "timeout": 0 * rows.ending}
        for batch_size in (256, 4096):
            learner, options = learner_on(name, rows, layout, batch_size, device), {"batch_size": batch_size}
            d3rlpy = partial(run_peer, "d3rlpy", "rate", arrays, config=config, device=device, **options)
            modes = {False, device == "cuda"}
            rates = np.array([(rate_of(learner), max(d3rlpy(compiled=mode) for mode in modes)) for _ in range(rounds)])
            (ours, theirs), ratios = np.median(rates, 0), np.sort(np.divide(*rates.T)).round(2)
            line = f"{name}, batch {batch_size}: {ours:,.1f} here; {theirs:,.1f} in d3rlpy, {ratios}x"
            if device == "cpu" and name in WITH_RLLIB:
                theirs = run_peer("rllib", "rate", arrays, algorithm=name, **options)
                line += f"; {theirs:,.1f} in RLlib, {ours / theirs:.1f}x"
            print(line, flush=True)


def _as_worker(rank, size, store, rates):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    learner = learner_on("dqn", *logs(False), 4096, "cpu", parallel=size > 1)
    for index in range(len(rates)):
        start = time.perf_counter()
        learner.advance(learner.step + 50)
        rates[index] = 50 * size * 4096 / (time.perf_counter() - start)
    dist.barrier()
    dist.destroy_process_group()


def workers():
    """Rows a second of DQN, with one core and a batch of 4,096 for each worker."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rates = torch.zeros(2, 6).share_memory_()
    for size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_as_worker, (size, f"{folder}/store", rates[size - 1]), size)
    one, two = rates[:, 1:].median(1).values.tolist()
    print(f"one worker: {one:,.0f} rows a second; two: {two:,.0f}, {two / one:.2f}x", flush=True)


if __name__ == "__main__":
    workers() if sys.argv[1] == "workers" else beside_the_peers(*sys.argv[1:])
