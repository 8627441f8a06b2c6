"""Confidence bounds that allow for chance, rare events, model error and what the logs cannot see."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from pipeline.evaluation.bootstrap import Estimate, standard_error
from pipeline.schema import Array

MIN_EFFECTIVE = 30  # Fewer effective episodes than this prove nothing.
THIN = 10  # With fewer than this, the value could be anywhere in the range of logged returns.
_MODEL_ERROR = 0.25  # Share of its correction to the value model that a modelled weighting is presumed to miss.


class Linear(NamedTuple):
    """An estimate, or a difference of two, seen as the model's value plus a weighted sum of residuals."""

    replicates: Array
    leverage: Array  # [n] The weight of each row's residual.
    correction: float  # That sum, where its weights come from a model; else 0.
    jumps: Array  # [2] How far down, and up, a surprising residual tends to go.
    slack: Array  # [2] How far down, and up, the part that the logs cannot see could move the estimate.
    effective: float  # Episodes.

    def __sub__(self, other: "Linear") -> "Linear":
        return Linear(
            self.replicates - other.replicates,
            self.leverage - other.leverage,
            self.correction - other.correction,
            np.maximum(self.jumps, other.jumps),
            self.slack + other.slack[::-1],
            min(self.effective, other.effective),
        )

    @property
    def value(self) -> float:
        return float(self.replicates[0])

    @property
    def error(self) -> float:
        return float(np.hypot(standard_error(self.replicates), _MODEL_ERROR * self.correction))

    def distance(self, other: "Linear") -> float:
        """In standard errors of the difference; 0 if `other` is too thinly supported to object."""
        error = standard_error(self.replicates - other.replicates)
        return abs(self.value - other.value) / error if error and other.effective >= MIN_EFFECTIVE else 0.0

    def bounds(self, tail: float) -> Array:
        """[2] Each is passed with a probability of about `tail`.

        The variance grows with the distance from the estimate, by the size of the event that would explain
        it. For a rate this is Wilson's interval, which is right even when no event has been seen.
        """
        z = stats.t.isf(tail, max(self.effective, THIN) - 1)
        cubes = self.leverage**3
        pulls = np.array([cubes.sum(where=cubes > 0), -cubes.sum(where=cubes < 0)])
        event = np.array([pulls @ self.jumps, pulls @ self.jumps[::-1]]) / max(self.leverage @ self.leverage, 1e-300)
        skew = z * z * event / 2 * (self.effective >= THIN)  # Below that, the slack spans every event.
        return np.asarray(self.value + (skew + np.hypot(z * self.error, skew) + self.slack) * [-1, 1])


@dataclass(frozen=True)
class Quantity:
    """A policy's value or its gain. Its bounds also span those of the estimators that cast doubt on it."""

    main: Linear
    doubts: tuple[Linear, ...] = ()

    @property
    def value(self) -> float:
        return self.main.value

    def bounds(self, tail: float) -> tuple[float, float]:
        views = np.array([view.bounds(tail) for view in (self.main, *self.doubts)])
        return float(views.min()), float(views.max())

    def estimate(self, confidence: float) -> Estimate:
        low, high = self.bounds((1 - confidence) / 2)
        return {"value": self.value, "low": low, "high": high}
