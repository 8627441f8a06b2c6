"""Training the models that judge, with the shared learner."""

from copy import deepcopy

import numpy as np

from pipeline.algorithms.base import Algorithm
from pipeline.evaluation.sample import Sample
from pipeline.schema import Array
from pipeline.training.learner import CHUNK, Learner, Schedule
from pipeline.training.pool import Pool

BATCH = 256
MAX_STEPS = 3000


def steps_for(transitions: int, passes: float, at_least: float = 0) -> int:
    return CHUNK * round(np.clip(max(passes * transitions / BATCH, at_least), 100, MAX_STEPS) / CHUNK)


def start(algorithm: Algorithm, sample: Sample, pool: Pool, steps: int, attempt: int = 0) -> Learner:
    schedule = Schedule(steps=steps, batch_size=BATCH, discounting=sample.discounting, seed=sample.seed + attempt)
    learner = Learner(algorithm, schedule, pool.device)
    learner.use(pool)
    return learner


def fit_by_validation(
    algorithm: Algorithm, sample: Sample, pool: Pool, training: Array, most_steps: int = MAX_STEPS
) -> None:
    """For a regression: keep the weights that do best on the last sixth of `training`, which it never fits."""
    cut = max(1, len(training) * 5 // 6)
    steps = min(steps_for(cut, passes=20, at_least=min(400, cut / 4)), most_steps)
    learner = start(algorithm, sample, pool.view(use=training[:cut]), steps)
    validation = learner.probe(pool.view(use=training[min(cut, len(training) - 1) :]), 8192)
    least, best = np.inf, algorithm.state_dict()
    for until in np.linspace(0, steps, 11).astype(int):
        learner.advance(until)
        if (loss := sum(learner.losses_on(validation).values())) < least:
            least, best = loss, deepcopy(algorithm.state_dict())
    algorithm.load_state_dict(best)
