import json
import os
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml

from benchmarks.problems import DATA
from pipeline.core.trajectory import StepType, Trajectory
from pipeline.demo import simulator
from pipeline.evaluation.page import Page
from pipeline.schema import Batch, Ending, Observation, Rows

DEMO = Path(simulator.__file__).with_name("notifications.yaml")
POLICYLOOP = str(Path(sys.executable).with_name("policyloop"))
# Each case names its source: ReAgent, TF-Agents, PI-SAC, PANDROIDE, a paper, or none where it is our own.
_CASES = json.loads(Path(__file__).with_name("reference_values.json").read_text())

needs_data = pytest.mark.skipif(not DATA.exists(), reason="the public data sets are not here")


def case(name):
    return _CASES[name]["inputs"], _CASES[name]["expected"]


def close(actual, expected, rtol=1e-5, atol=1e-6):
    actual = actual.detach() if isinstance(actual, torch.Tensor) else actual
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=rtol, atol=atol)


def floats(values):
    return torch.tensor(np.array(values, float), dtype=torch.float32)


def one_episode(sequence_number, reward, ending, end_marker_sequence_number=None, metric=None, **_):
    marker = end_marker_sequence_number is not None
    time = np.array([*sequence_number, *[end_marker_sequence_number] * marker], float)
    n = len(time)
    outcome = np.array([[*column, *[0] * marker] for column in (reward, metric) if column], float).T
    return Rows(
        state=np.arange(n, dtype=np.float32)[:, None],
        action=np.zeros(n, int),
        acted=np.arange(n) < len(reward),
        allowed=np.ones((n, 2), bool),
        candidates=np.zeros((n, 2, 0), np.float32),
        propensity=np.full(n, 0.5),
        outcome=outcome,
        time=time - time[0],
        ending=(np.arange(n) == n - 1) * Ending[ending.upper()],
    )


def batch_of(size, choices=2, next_allowed=None, **fields):
    """States are one-hot rows: `now` is the first `size`, and `next` the rest."""
    states, allowed = torch.eye(2 * size), torch.ones(size, choices, dtype=torch.bool)
    nothing, zeros = torch.zeros(size, choices, 0), torch.zeros(size)
    blank = dict.fromkeys(Batch._fields, zeros) | {
        "now": Observation(states[:size], allowed, nothing, nothing),
        "next": Observation(
            states[size:], allowed if next_allowed is None else torch.tensor(next_allowed).bool(), nothing, nothing
        ),
        "action": zeros.long(),
    }
    return Batch(**blank | fields)


def step_types(names):
    return torch.tensor(np.vectorize(lambda name: int(StepType[name]))(names))


def trajectory_of(given):
    convert = {name: step_types if name.endswith("type") else floats for name in Trajectory._fields}
    return Trajectory(**{name: make(given[name]) if name in given else None for name, make in convert.items()})


def page_of(episodes, **overrides):
    """From dicts of `reward`, `discount`, `ratio`, `q_logged` and `state_value`."""

    def joined(key):
        return np.concatenate([np.array(e.get(key, [0] * len(e["reward"])), float) for e in episodes])

    episode = np.repeat(np.arange(len(episodes)), [len(e["reward"]) for e in episodes])
    ones, zeros = np.ones(len(episode)), np.zeros((len(episode), 1))
    fields = {
        "episode": episode,
        "sequence_number": np.concatenate([np.arange(len(e["reward"])) for e in episodes]),
        "user": episode,
        "propensity": ones / 10,
        "probability": joined("ratio") / 10,
        "reward": joined("reward")[:, None],
        "discount": joined("discount"),
        "q": joined("q_logged")[:, None],
        "v": joined("state_value")[:, None],
        **dict.fromkeys(("tail_value", "model_reward", "policy_reward"), zeros),
        **dict.fromkeys(("allowed_mass", "visit_ratio", "history_visit_ratio"), ones),
    }
    return Page(**fields | overrides)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def policyloop(*arguments, **options):
    return subprocess.run([POLICYLOOP, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def marked():
    """An environment without the switches that this process has set, and a way to list what inherits it."""
    mark = uuid.uuid4().hex
    clean = {
        k: v
        for k, v in os.environ.items()
        if not re.match("ORT_|RAY_|SPARK_|PYSPARK_|MLFLOW_|GLOO_|PYTEST_|DO_NOT_TRACK|CI$", k)
    }

    def survivors():
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("TEST_MARK") == mark)
        return found

    return clean | {"TEST_MARK": mark}, survivors


def small_config(folder, train, **more):
    """Simulated logs, and one small candidate that they suffice to promote."""
    simulator.simulate(6000, seed=0).to_parquet(folder / "logs.parquet")
    demo = yaml.safe_load(DEMO.read_text())
    candidate = {"name": "q", "algorithm": "dqn", "hidden": [64], "learning_rate": 0.003, "batch_size": 128}
    config = {
        "name": demo["name"],
        "output": "out",
        "logs": demo["logs"],
        "train": {"candidates": [candidate], **train},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | more))
    return folder / "config.yaml"
