"""A learner at work: its curves, its checkpoints and its time budget."""

import math
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from pipeline.config import Config
from pipeline.errors import PipelineError
from pipeline.schema import Layout, Rows
from pipeline.stages.plan import Job
from pipeline.storage import write_json
from pipeline.training import checkpoint
from pipeline.training.learner import CHUNK, Learner, build
from pipeline.training.pool import Pool
from pipeline.training.transplant import transplant

_CURVE_POINTS = 40
_MOST_STEPS_PER_POINT = 500
_LONG_SECONDS = 25


class Trainee:
    """Only the leading worker writes."""

    def __init__(
        self,
        job: Job,
        config: Config,
        layout: Layout,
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
        # `seconds` went on updates alone, and `spent` on everything that a budget covers.
        fresh: dict[str, Any] = {"seconds": 0.0, "spent": 0.0, "curves": []}
        fresh["started_from"] = job.heritage and job.heritage.version
        self.progress = checkpoint.restore(self.checkpoint, self.learner) or fresh
        self.progress["step"] = self.learner.step
        self._end_at(self.progress.get("stop", job.stop) if job.seconds else job.stop)
        if not job.start or self.learner.step >= job.start + CHUNK:  # Else it is only the next online round.
            self.progress["resumed_from_step"] = self.learner.step
        usable = heldout is not None and heldout.starts_transition.any()
        self.heldout = Pool(heldout, layout, job.problem, device) if heldout and usable else None
        if leads:
            write_json(job.progress, self.progress)

    def unfinished(self, rotation: int, rotations: int) -> bool:
        return self.learner.step < self._end_of(rotation, rotations)

    def train(self, pool: Pool, rotation: int, rotations: int, loading_seconds: float) -> Iterator[None]:
        """Yields after each chunk of steps, so that others may take turns with it."""
        learner, mark = self.learner, time.monotonic() - loading_seconds
        if not self.unfinished(rotation, rotations):
            return
        learner.use(pool)
        if self.job.heritage and not learner.step:
            transplant(self.job.heritage, learner.algorithm)
        self.saved_at = time.monotonic()
        probe = learner.probe(self.heldout, self.job.schedule.batch_size) if self.heldout else None
        while self.unfinished(rotation, rotations):
            losses = yield from self._advance(min(self._end_of(rotation, rotations), self._next_point()))
            if self.leads:
                self._record(losses, probe)
            before, mark = mark, time.monotonic()
            self.progress["spent"] += mark - before
            if self.job.seconds and learner.step < self.progress["stop"]:
                self._fit_budget()
            if self.leads:
                self._save(at_once=not self.unfinished(rotation, rotations))
                write_json(self.job.progress, self.progress)
        learner.use(None)

    def _end_of(self, rotation: int, rotations: int) -> int:
        return int(self.job.start + (self.progress["stop"] - self.job.start) * (rotation + 1) // rotations)

    def _next_point(self) -> int:
        step = self.learner.step
        between = min(self.learner.schedule.steps / _CURVE_POINTS, _MOST_STEPS_PER_POINT)
        between = CHUNK * math.ceil((min(between, max(1, step)) if self.job.seconds else between) / CHUNK)
        return (step // between + 1) * between

    def _advance(self, until: int) -> Generator[None, None, dict[str, float]]:
        started = time.perf_counter()
        while self.learner.step < until:
            # Points may be minutes apart. A run that resumes between two has fewer steps in that one's mean.
            if (
                self.leads
                and self.progress["step"] < self.learner.step
                and time.perf_counter() > started + _LONG_SECONDS
            ):
                self._save(at_once=False)
            self.learner.advance(self.learner.step + 1)
            yield
        try:
            return self.learner.take_losses()
        except PipelineError as error:
            raise PipelineError(f"candidate {self.job.name!r}: {error}") from None
        finally:
            self.progress["seconds"] += time.perf_counter() - started

    def _fit_budget(self) -> None:
        """Shorten the schedule, rather than cut it off, so that the learning rate still falls to 0."""
        assert self.job.seconds
        step, spent = self.learner.step, self.progress["spent"]
        affordable = step + max(0, self.job.seconds - spent) * step / self.progress["seconds"]
        stop = torch.tensor(min(self.job.stop, int(affordable)), device=self.learner.device)
        if self.learner.parallel:
            dist.broadcast(stop, 0)
        self._end_at(int(stop))

    def _end_at(self, stop: int) -> None:
        self.progress["stop"] = stop
        if self.job.seconds:
            self.learner.schedule = replace(self.job.schedule, steps=stop)

    def _record(self, losses: dict[str, float], probe: Any) -> None:
        point = {f"loss/{name}": loss for name, loss in losses.items()}
        if probe:
            heldout = self.learner.losses_on(probe).items()
            point |= {f"heldout_loss/{name}": loss for name, loss in heldout if math.isfinite(loss)}
        self.progress["curves"].append((self.learner.step, point))
        self.progress["step"] = self.learner.step

    def _save(self, *, at_once: bool) -> None:
        if at_once or time.monotonic() - self.saved_at >= self.interval:
            checkpoint.save(self.checkpoint, self.learner, self.progress)
            self.saved_at = time.monotonic()
