"""Resampling whole episodes. An estimate is an array of *replicates*, the first of which is on the real data."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from scipy import sparse

from pipeline.schema import Array

RESAMPLES = 1000
_MAX_UNITS = 4096


class Estimate(TypedDict):
    value: float
    low: float
    high: float


class Resamples:
    """The same `user` and seed give the same resamples, so that differences between policies are paired.

    Past `_MAX_UNITS` users, who are in random order, they are dealt into that many groups, and the groups
    are drawn. A sum has the same variance either way, and the cost stops growing.
    """

    def __init__(self, user: Array, seed: int = 0) -> None:
        numbered = np.cumsum(np.append(False, user[1:] != user[:-1]))
        self.users = int(numbered[-1]) + 1
        self.units = min(self.users, _MAX_UNITS)
        self.unit = numbered % self.units  # [n]
        drawn = np.random.default_rng(seed).integers(self.units, size=(RESAMPLES, self.units))
        self.counts = np.array([np.ones(self.units), *(np.bincount(d, minlength=self.units) for d in drawn)]).T.copy()

    def by_unit(self, values: Array) -> Array:
        return np.bincount(self.unit, values, self.units)

    def total(self, values: Array) -> Array:
        """Replicates of the sum of `values` [n]."""
        return np.asarray(self.by_unit(values) @ self.counts)

    def by_step(self, values: Array, step: Array) -> sparse.csr_array:
        """[T, units] sums. Times `counts`, they are replicates of each step's sum."""
        return sparse.csr_array((values, (step, self.unit)), shape=(step.max() + 1, self.units))

    def blocks(self, steps: int) -> Iterator[Array]:
        """`counts`, a few replicates at a time, so that a very long episode does not exhaust memory."""
        width = max(1, 2_000_000 // steps)
        for at in range(0, RESAMPLES + 1, width):
            yield np.ascontiguousarray(self.counts[:, at : at + width])


def standard_error(replicates: Array) -> float:
    return float(replicates[1:].std(ddof=1))


def percentile_interval(replicates: Array, confidence: float) -> Estimate | None:
    if not np.isfinite(replicates).all():
        return None
    low, high = np.quantile(replicates[1:], [(1 - confidence) / 2, (1 + confidence) / 2])
    value = float(replicates[0])
    return {"value": value, "low": min(float(low), value), "high": max(float(high), value)}
