"""What to train: each candidate's settings, with every `auto` resolved from the data."""

import inspect
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.algorithms import ALGORITHMS
from pipeline.algorithms.base import Algorithm, Settings
from pipeline.config import Config
from pipeline.config.learning import NEEDS_PROPENSITIES, Candidate
from pipeline.config.section import seconds
from pipeline.console import console
from pipeline.core.transitions import Discounting, transitions
from pipeline.data.reader import Dataset
from pipeline.errors import InputError, require
from pipeline.export.model import Model
from pipeline.schema import Layout, Problem, Rows
from pipeline.stages.provenance import provenance
from pipeline.stages.warm_start import heritage, obstacle
from pipeline.storage import Location, key_of
from pipeline.training.learner import Schedule
from pipeline.training.pool import bytes_per_row, describe
from pipeline.training.transplant import Heritage

_MOST_FRAMES = 32_768  # In a batch of episodes, which are all padded to the longest.
_SAMPLE_ROWS = 50_000
# One fit, served at three distances from the logging policy: a near one can be proved better when a far one cannot.
_DEFAULTS = {
    "careful": {"caution": 1.0, "temperature": 1.0, "stay": 0.15},
    "balanced": {"caution": 0.5, "temperature": 0.3, "stay": 0.15},
    "bold": {"caution": 0.25, "temperature": 0.0, "bandwidth": 0.05},
}


@dataclass(frozen=True, kw_only=True)
class _Resolved:
    """A candidate, with nothing left to `auto`."""

    name: str
    algorithm: str
    implementation: type[Algorithm]
    settings: Settings
    schedule: Schedule
    problem: Problem
    description: dict[str, Any]  # Stored with the export.
    seconds: float | None = None  # Its learner's share of the budget.
    heritage: Heritage | None = None  # What it starts from.


@dataclass(frozen=True, kw_only=True)
class Job(_Resolved):
    folder: Location  # Of its learner, which candidates that differ only in how they are served share.
    policy: Location  # Where the export goes.
    model: Location  # The same, for MLflow.
    stop: int  # The steps to take on this dataset. Online, they are a part of the schedule.
    start: int = 0

    @property
    def progress(self) -> Location:
        return self.folder / "progress.json"


def default_candidates() -> list[Candidate]:
    return [
        Candidate.model_validate({"name": name, "algorithm": "pessimistic", **settings})
        for name, settings in _DEFAULTS.items()
    ]


def preferred_candidate(config: Config) -> str | None:
    """The best bet unless the held-out episodes say otherwise. Its bounds already allow for what it does not know."""
    return "bold" if config.train.candidates is None else None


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
    train, judged = config.train, discounting(config, dataset)
    candidates = default_candidates() if train.candidates is None else train.candidates
    if not candidates:
        return []
    sample = dataset.sample(heldout=False, max_rows=min(_SAMPLE_ROWS, pool_rows(config, dataset)))
    if not sample or not sample.starts_transition.any():
        raise InputError("no episode is left to train on. Log more episodes, or lower evaluate.holdout.")
    if config.gamma == 1 and (horizon := config.evaluate.horizon):
        # Values must be finite, so look about as far ahead as evaluation does.
        gap = transitions(sample, judged).time_diff.mean()
        span = seconds(horizon) if isinstance(horizon, str) else horizon * gap
        judged = replace(judged, gamma=max(0.0, 1 - gap / span) ** ((judged.time_unit or gap) / gap))

    origin = provenance(config)
    jobs = [_resolved(config, dataset, candidate, sample, judged, origin) for candidate in candidates]
    if train.start_from == "champion" and champion:
        jobs = _from_the_champion(jobs, champion, dataset.manifest.layout, sample, origin)
    if train.budget_minutes:
        share = 60 * train.budget_minutes / len({_learner_key(config, dataset, job) for job in jobs})
        jobs = [replace(job, seconds=share) for job in jobs]
    return [_placed(config, dataset, job) for job in jobs]


def _resolved(
    config: Config, dataset: Dataset, candidate: Candidate, sample: Rows, usual: Discounting, origin: dict[str, Any]
) -> _Resolved:
    manifest, train, settings = dataset.manifest, config.train, candidate.settings
    implementation = candidate.implementation([manifest.layout.kind])
    require(
        all(candidate.name != p.name for p in config.evaluate.policies),
        f"evaluate.policies: {candidate.name!r} is a candidate's name.",
    )
    _check_data(candidate, implementation, dataset, sample)
    gamma = usual.gamma if candidate.gamma is None else candidate.gamma
    own = Discounting(gamma, usual.time_unit, getattr(settings, "n_step", 1))
    size = sum(part.transitions for part in manifest.split(heldout=False))
    problem = replace(describe(manifest.layout, sample, own), transitions=size)
    batch_size = candidate.batch_size or (auto_batch_size(problem) if train.batch_size == "auto" else train.batch_size)
    steps = candidate.steps or (auto_steps(problem, batch_size) if train.steps == "auto" else train.steps)
    if "episodes" in implementation.batches and not candidate.batch_size:
        batch_size = int(np.clip(batch_size / problem.episode_length, 8, 256))
        batch_size = max(1, min(batch_size, _MOST_FRAMES // manifest.counts["longest_episode"]))
    per_worker = math.ceil(batch_size / max(1, train.workers))
    return _Resolved(
        name=candidate.name,
        algorithm=candidate.algorithm,
        implementation=implementation,
        settings=settings,
        schedule=Schedule(steps=steps, batch_size=per_worker, discounting=own, seed=config.seed),
        problem=problem,
        description={"algorithm": candidate.algorithm, "hidden": list(settings.hidden), **origin},
    )


def _from_the_champion(
    jobs: list[_Resolved], champion: Model, layout: Layout, sample: Rows, origin: dict[str, Any]
) -> list[_Resolved]:
    then = champion.description
    alike = [all(job.description[key] == then.get(key) for key in ("algorithm", "hidden")) for job in jobs]
    unlike = None if any(alike) else "no candidate has its algorithm and layer widths"
    if reason := obstacle(champion, layout, origin) or unlike:
        console.print(f"Training cannot start from the champion, since {reason}.")
        return jobs
    inherited, seen = heritage(champion, layout, sample), sorted({*origin["log_files"], *then["log_files"]})
    return [
        replace(job, heritage=inherited, description=job.description | {"log_files": seen}) if heir else job
        for job, heir in zip(jobs, alike, strict=True)
    ]


def _learner_key(config: Config, dataset: Dataset, job: _Resolved) -> str:
    train = config.train
    settings = {key: value for key, value in asdict(job.settings).items() if key not in job.settings.serving_only}
    return key_of(
        dataset.folder.name,
        job.algorithm,
        None if job.algorithm in ALGORITHMS else Path(inspect.getfile(job.implementation)).read_bytes(),
        settings,
        asdict(job.schedule),
        job.seconds,
        job.heritage and job.heritage.version,
        max(1, train.workers),
        train.pool_mb,
        train.online and (train.online.model_dump(), job.name, asdict(job.settings)),  # What is served makes its logs.
    )


def _placed(config: Config, dataset: Dataset, job: _Resolved) -> Job:
    folder = config.output / "candidates" / _learner_key(config, dataset, job)
    key = key_of(folder.name, job.name, asdict(job.settings))[:8]
    return Job(
        **vars(replace(job, description={"version": f"{job.name}-{key}", **job.description})),
        folder=folder,
        policy=folder / f"export-{key}" / "policy",
        model=folder / f"model-{key}",
        stop=job.schedule.steps,
    )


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


def auto_batch_size(problem: Problem) -> int:
    return 256 if problem.transitions < 50_000 else 512 if problem.transitions < 200_000 else 1024


def auto_steps(problem: Problem, batch_size: int) -> int:
    """Enough for values to travel back over the horizon, and for eight passes; fewer where those would take long."""
    passes = 8 * problem.transitions / batch_size
    enough = max(min(passes, math.sqrt(3000 * passes)), 60 * problem.horizon)
    return 100 * math.ceil(np.clip(enough, 400, 20_000) / 100)
