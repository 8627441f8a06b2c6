"""A dataset to trained policies. Every worker runs `train`; the candidates share its pool."""

import time
from collections import deque
from itertools import chain

import torch
import torch.distributed as dist

from pipeline.config import Config
from pipeline.data.reader import Dataset
from pipeline.export.graph import Serving, export
from pipeline.stages.plan import Job, pool_rows
from pipeline.stages.trainee import Trainee
from pipeline.storage import stored
from pipeline.training.graphs import side_by_side
from pipeline.training.pool import Pool
from pipeline.training.shard import Shard

_HELDOUT_ROWS = 2048


def train(config: Config, dataset: Dataset, jobs: list[Job], device: torch.device) -> None:
    """Jobs that have the same folder share one learner."""
    trainees = learn(config, dataset, list({job.folder: job for job in jobs}.values()), device)
    if algorithms := {each.job.folder: each.learner.algorithm for each in trainees if each.leads}:
        example = dataset.read(next(part for part in dataset.manifest.split(heldout=False) if part.transitions))
        for folder, algorithm in algorithms.items():
            due = [job for job in jobs if job.folder == folder and not stored(job.policy)]
            if servings := [Serving(job.settings, job.policy, job.description) for job in due]:
                export(algorithm, dataset.manifest.layout, example, servings)


def learn(config: Config, dataset: Dataset, jobs: list[Job], device: torch.device) -> list[Trainee]:
    in_group = config.train.workers > 1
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
    trainees = [Trainee(job, config, layout, device, heldout, leads=rank == 0, parallel=workers > 1) for job in jobs]

    def rotations(job: Job) -> int:
        steps = 0 if job.seconds else job.stop - job.start  # A budget may allow very few.
        return shard.rotations(steps, job.schedule.batch_size)

    # Candidates with as many rotations go through the data together. So none depends on the others.
    for count in sorted({rotations(job) for job in jobs}):
        group = [each for each in trainees if rotations(each.job) == count]
        pending = [r for r in range(count) if any(each.unfinished(r, count) for each in group)]
        since = time.monotonic()
        for rotation, (pieces, use) in zip(pending, shard.stream(pending), strict=True):
            pool = Pool(pieces, layout, jobs[0].problem, device, use)
            pieces.clear()  # The generator holds the list too.
            loading = (time.monotonic() - since) / len(group)
            turns = [each.train(pool.view(problem=each.job.problem), rotation, count, loading) for each in group]
            if device.type == "cuda" and not config.train.budget_minutes:
                side_by_side(turns)
            else:
                deque(chain(*turns), maxlen=0)
            del pool, turns
            since = time.monotonic()
    return trainees
