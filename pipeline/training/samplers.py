"""Random positions in a pool, turned into the batches that an algorithm asks for."""

from collections.abc import Iterator
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pipeline.algorithms.base import Algorithm, Frames
from pipeline.core.trajectory import StepType, Trajectory, map_leaves
from pipeline.core.transitions import Discounting, is_last, transitions
from pipeline.schema import Array, Batch, Ending, Observation
from pipeline.training.pool import Pool


class Sampler(Protocol):
    size: int  # Positions are below this.
    noise_shape: tuple[int, ...]  # For one position, before the algorithm's own width.
    notes: Tensor | None  # `Algorithm.note` of each row of the pool.

    def batches(self, index: Tensor, noise: Tensor) -> Iterator[Batch | Frames]:
        """One for each row of `index` [K, B]."""


def sampler_for(algorithm: Algorithm, pool: Pool, discounting: Discounting) -> Sampler:
    if algorithm.batches == "transitions":
        return TransitionSampler(pool, discounting)
    return FrameSampler(pool, discounting, algorithm.window, finished_only=algorithm.batches == "finished episodes")


class TransitionSampler:
    noise_shape: tuple[int, ...] = ()
    notes: Tensor | None = None

    def __init__(self, pool: Pool, discounting: Discounting) -> None:
        steps = transitions(pool.rows, discounting)
        reward = steps.outcome[:, 0] / pool.problem.scale[0]
        columns = (steps.row, steps.next_row, steps.has_next_action, reward.astype("f4"), steps.discount.astype("f4"))
        self.pool, self.size, self.table = (pool, len(pool.use), [pool.put(column[pool.use]) for column in columns])
        self.outcome = pool.put(pool.rows.outcome / pool.problem.scale).float()

    def batches(self, index: Tensor, noise: Tensor) -> Iterator[Batch]:
        # Gathering many batches at once saves kernel launches, unless they are large.
        together = max(1, min(len(index), (64 << 20) // (index.shape[1] * self.pool.observation_bytes)))
        for rows, noises in zip(index.split(together), noise.split(together), strict=True):
            now, following, *rest = self._gather(rows.flatten(), noises.flatten(0, 1))
            pieces = (column.unflatten(0, rows.shape).unbind() for column in (*now, *following, *rest))
            for piece in zip(*pieces, strict=True):
                yield Batch(Observation(*piece[:4]), Observation(*piece[4:8]), *piece[8:])

    def _gather(self, index: Tensor, noise: Tensor) -> Batch:
        pool = self.pool
        row, next_row, has_next_action, reward, discount = (column.index_select(0, index) for column in self.table)
        note, next_note = (at if self.notes is None else self.notes.index_select(0, at) for at in (row, next_row))
        return Batch(
            now=pool.observe(row),
            next=pool.observe(next_row),
            action=pool.action.index_select(0, row),
            next_action=pool.action.index_select(0, next_row),
            has_next_action=has_next_action,
            reward=reward,
            discount=discount,
            outcome=self.outcome.index_select(0, row),
            row=row,
            next_row=next_row,
            noise=noise,
            note=note,
            next_note=next_note,
        )


class FrameSampler:
    """Windows of `window` frames that start at any transition; or, if that is 0, whole episodes.

    Each episode's frames are its transitions and then a boundary, which is repeated to fill a row.
    """

    noise_shape: tuple[int, ...]
    notes: Tensor | None = None

    def __init__(self, pool: Pool, discounting: Discounting, window: int, *, finished_only: bool) -> None:
        rows, steps = pool.rows, transitions(pool.rows, Discounting(discounting.gamma, discounting.time_unit))
        last = is_last(rows.episode[steps.row])
        first, after = np.roll(last, 1), np.flatnonzero(last) + 1
        frame = np.arange(len(last)) + np.cumsum(last) - last  # Of each transition.
        boundary = frame[last] + 1

        def frames(values: Array, on_boundary: Array | float) -> Tensor:
            return pool.put(np.insert(values, after, on_boundary))

        propensity = rows.propensity[steps.row] * pool.density_factor
        possible = pool.layout.within_bounds(rows.action[steps.row])
        self.row = frames(steps.row, steps.next_row[last])
        self.columns = {
            "step_type": frames(np.where(first, StepType.FIRST, StepType.MID), StepType.LAST),
            "next_step_type": frames(np.where(last, StepType.LAST, StepType.MID), StepType.FIRST),
            "policy_info": frames(np.where(possible, np.nan_to_num(propensity, nan=1), 1e30), 1).float(),
            "reward": frames(steps.outcome[:, 0] / pool.problem.scale[0], 0).float(),
            "discount": frames(steps.discount, 0).float(),
        }
        starts, ends = frame[first], boundary
        if window:
            starts, ends = frame[pool.use], boundary[(np.cumsum(last) - last)[pool.use]]
        elif finished_only:
            finished = rows.ending[steps.next_row[last]] != Ending.RUNNING
            starts, ends = starts[finished], ends[finished]
        length = window or int((ends - starts).max(initial=0)) + 1
        self.pool, self.size, self.noise_shape = pool, len(starts), () if window else (length,)
        self.starts, self.ends, self.time = pool.put(starts), pool.put(ends), pool.put(np.arange(length))

    def batches(self, index: Tensor, noise: Tensor) -> Iterator[Frames]:
        for chosen, draws in zip(index, noise, strict=True):
            frame = torch.minimum(self.starts[chosen, None] + self.time, self.ends[chosen, None])
            row = self.row[frame]
            seen = map_leaves(partial(torch.unflatten, dim=0, sizes=row.shape), self.pool.observe(row.flatten()))
            columns = {name: column[frame] for name, column in self.columns.items()}
            yield Frames(Trajectory(observation=seen, action=self.pool.action[row], **columns), draws)
