"""Transitions and returns, as index arithmetic over rows that store each state once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_banded

from pipeline.schema import Array, Ending, Rows


@dataclass(frozen=True)
class Discounting:
    gamma: float
    time_unit: float | None = None  # When set, `gamma` applies per this much elapsed time, not per step.
    n_step: int = 1


class Transitions(NamedTuple):
    row: Array  # [L] where each starts
    next_row: Array  # [L]; the last row itself when a terminal episode has no end marker
    step: Array  # [L] steps covered
    outcome: Array  # [L, 1 + M] discounted sum over those steps
    discount: Array  # [L]
    time_diff: Array  # [L]
    has_next_action: Array  # [L] bool


def transitions(rows: Rows, discounting: Discounting) -> Transitions:
    last, starts = rows.ending != Ending.NONE, rows.starts_transition
    following = np.arange(len(rows)) + ~last
    gap = np.where(last, discounting.time_unit or 1.0, rows.time[following] - rows.time)
    terminates = (rows.ending[following] == Ending.TERMINAL) & (last | ~rows.acted[following])
    factor = discounting.gamma ** (gap / discounting.time_unit if discounting.time_unit else 1.0) * ~terminates

    row = np.flatnonzero(starts)
    at, going = row, np.ones(len(row), bool)
    step, time_diff, discount = np.zeros(len(row), int), np.zeros(len(row)), np.ones(len(row))
    outcome, ended = np.zeros((len(row), rows.outcome.shape[1])), ~going
    for _ in range(discounting.n_step):
        outcome += (going * discount)[:, None] * rows.outcome[at]
        discount *= np.where(going, factor[at], 1.0)
        time_diff += going * gap[at]
        step += going
        ended |= going & terminates[at]
        at = np.where(going, following[at], at)
        going = ~ended & starts[at]
    return Transitions(row, at, step, outcome, discount, time_diff, ~ended & rows.acted[at])


def returns_to_go(outcome: Array, discount: Array, last: Array) -> Array:
    """`G_t = r_t + d_t G_{t+1}` within episodes, for each column of `outcome` [n, K], in linear time."""
    bands = np.ones((2, len(discount)))
    bands[0, 1:] = -(discount * ~last)[:-1]
    return np.asarray(solve_banded((0, 1), bands, outcome.astype(float), check_finite=False))


def is_last(episode: Array) -> Array:
    """Which entries end a run of equal values."""
    return np.append(episode[1:] != episode[:-1], True)[: len(episode)]
