"""What to train: each candidate's settings, with every `auto` resolved from the data."""

import inspect
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from pipeline.algorithms import ALGORITHMS
from pipeline.algorithms.base import Algorithm, Settings
from pipeline.config import Config
from pipeline.config.learning import NEEDS_PROPENSITIES, Candidate
from pipeline.config.section import seconds
from pipeline.core.transitions import Discounting, transitions
from pipeline.data.reader import Dataset
from pipeline.errors import require
from pipeline.export.model import Model
from pipeline.schema import ActionKind, Problem, Rows
from pipeline.storage import key_of
from pipeline.training.learner import Schedule
from pipeline.training.pool import bytes_per_row, describe

_MOST_FRAMES = 32_768  # In a batch of episodes, which are all padded to the longest.
_DEFAULTS: dict[str, dict[str, object]] = {
    "careful": {"algorithm": "cql", "alpha": 1.0},
    "balanced": {"algorithm": "cql", "alpha": 0.2},
    "bold": {"algorithm": "dqn"},
}
_CONTINUOUS_DEFAULTS: dict[str, dict[str, object]] = {
    "careful": {"algorithm": "td3_bc", "bandwidth": 0.25},
    "bold": {"algorithm": "iql"},
}


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    algorithm: str
    implementation: type[Algorithm]
    settings: Settings
    schedule: Schedule
    problem: Problem
    folder: Path
    policy: Path  # Where the export goes.
    stop: int  # The steps to take on this dataset. Online, they are a part of the schedule.
    start: int = 0

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def progress(self) -> Path:
        return self.folder / "progress.json"


def default_candidates(kind: ActionKind) -> list[Candidate]:
    """At several distances from the logging policy: a near one can be proved better when a bold one cannot."""
    chosen = _CONTINUOUS_DEFAULTS if kind == "continuous" else _DEFAULTS
    return [Candidate.model_validate({"name": name, **settings}) for name, settings in chosen.items()]


def discounting(config: Config, dataset: Dataset) -> Discounting:
    """That of evaluation. Raises if the value that the config asks for does not exist."""
    manifest, unit = dataset.manifest, config.time_unit
    for key, value in (("time_unit", unit), ("evaluate.horizon", config.evaluate.horizon)):
        require(manifest.timed or not isinstance(value, str), f"{key} is a duration, so logs.order must hold times.")
    require(
        config.gamma < 1 or manifest.counts["terminal_episodes"] > 0 or config.evaluate.horizon is not None,
        "with gamma: 1 and no terminal episode, the return has no finite value. Set evaluate.horizon, or lower gamma.",
    )
    return Discounting(config.gamma, seconds(unit) if isinstance(unit, str) else unit)


def pool_rows(config: Config, dataset: Dataset) -> int:
    return max(1, int(config.train.pool_mb * 2**20 / bytes_per_row(dataset.manifest.layout)))


def plan(config: Config, dataset: Dataset, champion: Model | None = None) -> list[Job]:
    layout, train, judged = dataset.manifest.layout, config.train, discounting(config, dataset)
    candidates = default_candidates(layout.kind) if train.candidates is None else train.candidates
    if not candidates:
        return []
    parts = [part for part in dataset.manifest.split(heldout=False) if part.transitions]
    require(bool(parts), "no episode is left to train on. Log more episodes, or lower evaluate.holdout.")
    sample, size = dataset.read(parts[0]), sum(part.transitions for part in parts)
    gamma, horizon = config.gamma, config.evaluate.horizon
    if gamma == 1 and horizon:  # Values must be finite, so look about as far ahead as evaluation does.
        gap = transitions(sample, judged).time_diff.mean()
        span = seconds(horizon) if isinstance(horizon, str) else horizon * gap
        gamma = max(0.0, 1 - gap / span) ** ((judged.time_unit or gap) / gap)

    jobs = []
    for candidate in candidates:
        implementation = candidate.implementation([layout.kind])
        require(
            all(candidate.name != p.name for p in config.evaluate.policies),
            f"evaluate.policies: {candidate.name!r} is a candidate's name.",
        )
        settings = candidate.settings
        _check_data(candidate, implementation, dataset, sample)
        own = Discounting(
            gamma if candidate.gamma is None else candidate.gamma, judged.time_unit, getattr(settings, "n_step", 1)
        )
        problem = describe(layout, sample, own)
        batch_size = candidate.batch_size or (_batch_size(size) if train.batch_size == "auto" else train.batch_size)
        steps = candidate.steps or (_steps(size, batch_size, problem) if train.steps == "auto" else train.steps)
        if "episodes" in implementation.batches and not candidate.batch_size:
            batch_size = int(np.clip(batch_size / problem.episode_length, 8, 256))
            batch_size = max(1, min(batch_size, _MOST_FRAMES // dataset.manifest.counts["longest_episode"]))
        per_worker = math.ceil(batch_size / max(1, train.workers))
        schedule = Schedule(steps=steps, batch_size=per_worker, discounting=own, seed=config.seed)
        made_from = (
            candidate.name,
            candidate.algorithm,
            asdict(settings),
            asdict(schedule),
            max(1, train.workers),
            train.pool_mb,
            train.online and train.online.model_dump(),
            None if candidate.algorithm in ALGORITHMS else Path(inspect.getfile(implementation)).read_bytes(),
        )
        folder = config.output / "candidates" / key_of(dataset.folder.name, made_from)
        jobs.append(
            Job(
                name=candidate.name,
                algorithm=candidate.algorithm,
                implementation=implementation,
                settings=settings,
                schedule=schedule,
                problem=problem,
                folder=folder,
                policy=folder / "policy",
                stop=steps,
            )
        )
    return jobs


def _check_data(candidate: Candidate, implementation: type[Algorithm], dataset: Dataset, sample: Rows) -> None:
    counts, who = dataset.manifest.counts, f"candidate {candidate.name!r}: {candidate.algorithm}"
    require(
        implementation.batches != "finished episodes" or counts["unfinished_episodes"] < counts["episodes"],
        f"{who} learns from complete episodes, and none is flagged terminal or "
        "truncated. If they are complete, set logs.last_row.",
    )
    if candidate.settings.needs_propensities:
        missing = counts["rows_without_propensity"]
        require(not missing, f"{who} {NEEDS_PROPENSITIES}, and {missing:,} rows have none.")
        layout = dataset.manifest.layout
        unit_box = bool(layout.low) and math.isclose(np.subtract(layout.high, layout.low).prod(), 1, rel_tol=0.01)
        require(
            unit_box or not (sample.propensity[sample.acted] == 1).all(),
            f"{who} {NEEDS_PROPENSITIES}, and they are all 1.",
        )


def _batch_size(size: int) -> int:
    return 256 if size < 50_000 else 512 if size < 200_000 else 1024


def _steps(size: int, batch_size: int, problem: Problem) -> int:
    """Enough to see each transition several times, and for values to travel back over the horizon."""
    return 100 * math.ceil(np.clip(max(8 * size / batch_size, 60 * problem.horizon), 300, 20_000) / 100)
