"""A dataset to trained policies. Every worker runs `train`; the candidates share its pool."""

import math
import time
from typing import Any

import torch
import torch.distributed as dist

from pipeline.config import Config
from pipeline.data.reader import Dataset
from pipeline.errors import PipelineError
from pipeline.export.graph import export
from pipeline.schema import Rows
from pipeline.stages.evaluate import provenance
from pipeline.stages.plan import Job, pool_rows
from pipeline.storage import write_json
from pipeline.training import checkpoint
from pipeline.training.learner import CHUNK, Learner, build
from pipeline.training.pool import Pool
from pipeline.training.shard import Shard

_CURVE_POINTS = 40
_MOST_STEPS_PER_POINT = 500
_HELDOUT_ROWS = 2048


def train(config: Config, dataset: Dataset, jobs: list[Job], device: torch.device) -> None:
    if trainees := learn(config, dataset, jobs, device):
        example = dataset.read(next(part for part in dataset.manifest.split(heldout=False) if part.transitions))
        for job, trainee in zip(jobs, trainees, strict=True):
            names = {"version": f"{job.name}-{job.folder.name[:8]}", "algorithm": job.algorithm}
            export(
                trainee.learner.algorithm, dataset.manifest.layout, example, job.policy, **names, **provenance(config)
            )


def learn(config: Config, dataset: Dataset, jobs: list[Job], device: torch.device) -> list["Trainee"]:
    """Returns nothing but on the leading worker."""
    in_group = config.train.workers > 0
    rank, workers = (dist.get_rank(), dist.get_world_size()) if in_group else (0, 1)
    layout, parts = dataset.manifest.layout, dataset.manifest.split(heldout=False)
    shard = Shard(
        parts, dataset.read, rank=rank, workers=workers, pool_rows=pool_rows(config, dataset), seed=config.seed
    )
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    heldout = (
        dataset.sample(heldout=True, max_rows=_HELDOUT_ROWS) if config.train.heldout_curves and rank == 0 else None
    )
    trainees = [Trainee(job, config, dataset, device, heldout, leads=rank == 0, parallel=workers > 1) for job in jobs]

    # Candidates with as many rotations go through the data together. So none depends on the others.
    for count in sorted({shard.rotations(job.stop - job.start) for job in jobs}):
        group = [each for each in trainees if shard.rotations(each.job.stop - each.job.start) == count]
        pending = [r for r in range(count) if any(each.learner.step < each.end_of(r, count) for each in group)]
        for rotation, (rows, use) in zip(pending, shard.stream(pending), strict=True):
            pool = Pool(rows, layout, jobs[0].problem, device, use)
            for trainee in group:
                trainee.train(pool.view(problem=trainee.job.problem), trainee.end_of(rotation, count))
            del pool
    return [trainee for trainee in trainees if trainee.leads]


class Trainee:
    """A candidate's learner, with its curves and checkpoints. Only the leading worker writes."""

    def __init__(
        self,
        job: Job,
        config: Config,
        dataset: Dataset,
        device: torch.device,
        heldout: Rows | None,
        *,
        leads: bool,
        parallel: bool,
    ) -> None:
        self.job, self.leads, self.interval = job, leads, config.train.checkpoint_seconds
        algorithm = build(job.implementation, job.settings, job.problem, job.schedule.seed)
        self.learner = Learner(algorithm, job.schedule, device, parallel=parallel)
        self.checkpoint, self.saved_at = job.folder / "checkpoint.npz", time.monotonic()
        self.progress: dict[str, Any] = checkpoint.restore(self.checkpoint, self.learner) or {
            "seconds": 0.0,
            "curves": [],
        }
        self.progress["step"] = self.learner.step
        if not job.start or self.learner.step >= job.start + CHUNK:  # Else it is only the next online round.
            self.progress["resumed_from_step"] = self.learner.step
        usable = heldout is not None and heldout.starts_transition.any()
        self.heldout = Pool(heldout, dataset.manifest.layout, job.problem, device) if heldout and usable else None
        if leads:
            write_json(job.progress, self.progress)

    def end_of(self, rotation: int, rotations: int) -> int:
        return self.job.start + (self.job.stop - self.job.start) * (rotation + 1) // rotations

    def train(self, pool: Pool, until: int) -> None:
        learner, between = (
            self.learner,
            min(math.ceil(self.job.schedule.steps / _CURVE_POINTS), _MOST_STEPS_PER_POINT),
        )
        learner.use(pool)
        while learner.step < until:
            started = time.perf_counter()
            learner.advance(min(until, learner.step + between))
            try:
                losses = learner.take_losses()
            except PipelineError as error:
                raise PipelineError(f"candidate {self.job.name!r}: {error}") from None
            if self.leads:
                self._record(losses, time.perf_counter() - started, pausing=learner.step >= until)
        learner.use(None)

    def _record(self, losses: dict[str, float], seconds: float, *, pausing: bool) -> None:
        point = {f"loss/{name}": loss for name, loss in losses.items()}
        if self.heldout:
            heldout = self.learner.losses_on(self.heldout, self.job.schedule.batch_size).items()
            point |= {f"heldout_loss/{name}": loss for name, loss in heldout if math.isfinite(loss)}
        self.progress["curves"].append((self.learner.step, point))
        self.progress["seconds"] += seconds
        self.progress["step"] = self.learner.step
        if pausing or time.monotonic() - self.saved_at >= self.interval:
            checkpoint.save(self.checkpoint, self.learner, self.progress)
            self.saved_at = time.monotonic()
        write_json(self.job.progress, self.progress)
