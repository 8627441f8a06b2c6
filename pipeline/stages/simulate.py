"""What needs a simulator: collecting logs, true returns for the report, and training online."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from pipeline.config import Config
from pipeline.config.logs import Logs
from pipeline.data.launch import Launch
from pipeline.data.reader import Dataset
from pipeline.data.spark import spark_session
from pipeline.evaluation.bootstrap import Estimate
from pipeline.evaluation.judge import Map
from pipeline.export.model import is_whole
from pipeline.rollouts import Rollouts
from pipeline.schema import Array
from pipeline.stages.plan import Job
from pipeline.stages.preprocess import preprocess, stored_dataset
from pipeline.storage import Location


def mean_return(pieces: list[list[Array]], gamma: float = 1.0, confidence: float = 0.95) -> Estimate:
    returns = np.array([rewards @ gamma ** np.arange(len(rewards)) for piece in pieces for rewards in piece])
    margin = stats.t.ppf((1 + confidence) / 2, len(returns) - 1) * stats.sem(returns) if len(returns) > 1 else 0.0
    return {
        "value": float(returns.mean()),
        "low": float(returns.mean() - margin),
        "high": float(returns.mean() + margin),
    }


def collect(rollouts: Rollouts, folder: Location, spread: Map) -> dict[str, Any]:
    mapping = rollouts.mapping()
    pieces = list(spread(partial(rollouts.write, folder), rollouts.pieces))
    steps = sum(len(rewards) for piece in pieces for rewards in piece)
    return {
        "episodes": rollouts.episodes,
        "steps": steps,
        "return": mean_return(pieces),
        "logs": {"path": str(folder), **mapping},
    }


def true_returns(config: Config, model: Location | None, spread: Map) -> dict[str, Estimate]:
    assert config.evaluate.simulator
    rollouts = Rollouts(config.evaluate.simulator, model, config.evaluate.rollouts, config.seed + 1_000_000)
    pieces, confidence = list(spread(rollouts.rewards, rollouts.pieces)), config.promote.confidence
    return {"discounted": mean_return(pieces, config.gamma, confidence), "total": mean_return(pieces, 1.0, confidence)}


def train_online(
    config: Config, first: Dataset, job: Job, fit: Callable[[Dataset, list[Job]], None], spread: Map
) -> None:
    """The first round learns from the config's logs, and each later one from what the policy then collects."""
    online, datasets = config.train.online, [first]
    assert online
    keep = online.keep or (1 if "episodes" in job.implementation.batches else online.rounds)
    edges = [job.schedule.steps * turn // online.rounds for turn in range(online.rounds)]
    with spark_session(Launch.of(config)):  # Each round's preprocessing borrows it.
        for turn in range(1, online.rounds):
            folder = job.folder / "rounds" / str(turn)
            so_far = replace(job, start=edges[turn - 1], stop=edges[turn], policy=folder / "policy")
            if not is_whole(so_far.policy):
                fit(Dataset.joined(datasets[-keep:], first), [so_far])
            rollouts = Rollouts(online.simulator, so_far.policy, online.episodes, config.seed * online.rounds + turn)
            if not (dataset := stored_dataset(folder / "dataset")):
                collect(rollouts, folder / "logs", spread)
                dataset = preprocess(_reading(config, first, rollouts, folder / "logs"), folder / "dataset")
            datasets.append(dataset)
    fit(Dataset.joined(datasets[-keep:], first), [replace(job, start=edges[-1])])


def _reading(config: Config, first: Dataset, rollouts: Rollouts, logs: Location) -> Config:
    """For collected logs: all for training, with actions numbered as in the first dataset."""
    mapping = rollouts.mapping() | {"out_of_bounds": "clip", "reward_bonus": config.logs.reward_bonus}
    mapping["actions"] = first.manifest.layout.actions or None
    evaluate = config.evaluate.model_copy(update={"holdout": 0.0, "segment": None, "policies": []})
    changes = {"logs": Logs.model_validate({"path": str(logs), **mapping}), "evaluate": evaluate}
    return config.model_copy(update=changes | {"features": type(config.features)(boxcox=False, quantile=False)})
