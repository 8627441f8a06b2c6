"""Training on rows in memory, for measurements and tests that are about an algorithm and not the pipeline."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.problems import Tabular
from pipeline.config.learning import Candidate
from pipeline.core.transitions import Discounting
from pipeline.export.graph import ServedPolicies
from pipeline.export.model import in_scaled_units
from pipeline.schema import Picture
from pipeline.training.learner import Learner, Schedule, build
from pipeline.training.pool import Pool, describe


def learner_for(algorithm, rows, layout, gamma, *, steps, batch_size, seed=0, device="cpu", options=None, **settings):
    candidate = Candidate(name=algorithm, algorithm=algorithm, **settings)
    discounting = Discounting(gamma, n_step=settings.get("n_step", 1))
    problem, device = describe(layout, rows, discounting), torch.device(device)
    model = build(candidate.implementation([layout.kind]), candidate.settings, problem, seed)
    learner = Learner(
        model, Schedule(steps=steps, batch_size=batch_size, discounting=discounting, seed=seed), device, **options or {}
    )
    pool = Pool(rows, layout, problem, device)
    learner.use(pool)
    return learner, pool


@torch.no_grad()
def true_value(world, algorithm, layout):
    """Of the policy as it would be served."""
    served = ServedPolicies(algorithm, layout, [algorithm.settings]).eval()
    if not isinstance(world, Tabular):
        return world.value(lambda state: in_scaled_units(served(torch.tensor(state))[0].numpy(), layout), 20_000)
    states = world.states(np.arange(len(world.start)))
    return world.value(served(*(torch.tensor(getattr(states, name)) for name in served.inputs))[0].double().numpy())


def learned_value(world, episodes, algorithm, seed=0, **settings):
    rows = world.draw(episodes, seed)
    layout = world.layout(rows)
    learner, _ = learner_for(algorithm, rows, layout, world.gamma, seed=seed, **settings)
    learner.advance(learner.schedule.steps)
    learner.take_losses()
    return true_value(world, learner.algorithm, layout)


def with_pictures(rows, layout, size=19):
    """The first feature, also drawn as the place of a bright column."""
    column = np.clip(size / 2 + 3 * rows.state[:, 0], 0, size - 1).astype(int)
    picture = np.broadcast_to(255 * (np.arange(size) == column[:, None, None, None]), (len(rows), 1, size, size))
    return replace(rows, picture=picture.astype(np.uint8)), replace(
        layout, pictures=(Picture(("picture",), 1, size, size),), frames=2
    )
