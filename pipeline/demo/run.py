"""The whole pipeline on simulated logs, with each policy's true value beside its estimate."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline import driver
from pipeline.config import load_config
from pipeline.demo import simulator
from pipeline.export.model import Model
from pipeline.schema import Array
from pipeline.serving.decider import Decider
from pipeline.stages.results import Result
from pipeline.storage import atomically

USERS = 20_000


def served_policy(model: str) -> Array:
    """[S, A] what a model of this problem serves."""
    decisions = Decider(Model(Path(model)).folder).decide(simulator.requests())
    return np.array([[decision["probabilities"][action] for action in simulator.ACTIONS] for decision in decisions])


def run_demo(folder: Path, overrides: Sequence[str] = ()) -> Result:
    """Leaves the logs, the config and a file of requests in `folder`, to experiment with."""
    makers = {
        "logs.parquet": lambda path: simulator.simulate(USERS, seed=0).to_parquet(path),
        "requests.jsonl": lambda path: simulator.STATES.to_json(path, orient="records", lines=True),
        "config.yaml": lambda path: shutil.copyfile(Path(__file__).with_name("notifications.yaml"), path),
    }
    for name, make in makers.items():
        if not (folder / name).exists():
            with atomically(folder / name) as draft:
                make(draft)
    config = load_config(folder / "config.yaml", overrides)
    result = driver.run(config)
    policies = {p["name"]: served_policy(p["model"]) for p in result["policies"] if p["algorithm"]}
    policies |= {
        "logged": simulator.LOGGING_POLICY,
        "uniform": simulator.ALLOWED / simulator.ALLOWED.sum(1, keepdims=True),
    }
    return result | {
        "true_values": {name: simulator.true_value(policy, config.gamma) for name, policy in policies.items()}
    }
