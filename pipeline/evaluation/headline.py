"""One estimate per policy, with bounds that allow for chance, model error and thin support.

docs/evaluation.md gives the rule and the reasons for it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from pipeline.core.transitions import returns_to_go
from pipeline.evaluation.bootstrap import Estimate, standard_error
from pipeline.evaluation.estimators import Estimators
from pipeline.schema import Array

Method = Literal["wdr", "mdr"]

MIN_EFFECTIVE = 30  # Fewer effective episodes than this prove nothing.
_MATERIAL_TAIL = 0.02  # Share of the discounted horizon that lies past the end of the logs.
_WDR_VARIANCE = 1.5  # WDR assumes less than MDR, so it is preferred at up to this multiple of the variance.
_MODEL_ERROR = 0.25  # Share of its correction to the value model that MDR is presumed to miss.
_DOUBT, _CONTRADICTION = 2.0, 3.0  # Standard errors between MDR and WDR.
_SHORTFALL = 3.0  # Standard errors by which the ratios must fall short of 1 to show unsupported actions.


class Linear(NamedTuple):
    """An estimate, or a difference of two, seen as the model's value plus a weighted sum of residuals."""

    replicates: Array
    leverage: Array  # [n] The weight of each row's residual.
    correction: float  # That sum, where its weights come from a model; else 0.
    jumps: Array  # [2] How far down, and up, a surprising residual tends to go.
    slack: Array  # [2] How far down, and up, the part that the logs cannot see could move the estimate.
    effective: float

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
    def error(self) -> float:
        return float(np.hypot(standard_error(self.replicates), _MODEL_ERROR * self.correction))

    def bounds(self, tail: float) -> Array:
        """[2] Each is passed with a probability of about `tail`.

        The variance grows with the distance from the estimate, by the size of the event that would explain
        it. For a rate this is Wilson's interval, which is right even when no event has been seen.
        """
        z = stats.t.isf(tail, max(self.effective - 1, 2))
        cubes = self.leverage**3
        pulls = np.array([cubes.sum(where=cubes > 0), -cubes.sum(where=cubes < 0)])
        event = np.array([pulls @ self.jumps, pulls @ self.jumps[::-1]]) / max(
            self.leverage @ self.leverage, 1e-300
        )
        skew = z * z * event / 2
        return np.asarray(self.replicates[0] + (skew + np.hypot(z * self.error, skew) + self.slack) * [-1, 1])


@dataclass(frozen=True)
class Quantity:
    """A policy's value or its gain. `doubt` is WDR's view of it, when that disagrees."""

    main: Linear
    doubt: Linear | None = None

    @property
    def value(self) -> float:
        return float(self.main.replicates[0])

    def bounds(self, tail: float) -> tuple[float, float]:
        views = np.array([view.bounds(tail) for view in (self.main, self.doubt) if view])
        return float(views.min()), float(views.max())

    def estimate(self, confidence: float) -> Estimate:
        low, high = self.bounds((1 - confidence) / 2)
        return {"value": self.value, "low": low, "high": high}


class Headline:
    """Of one outcome under one policy."""

    def __init__(self, estimators: Estimators) -> None:
        self.estimators, self.weights, self.page = estimators, estimators.weights, estimators.page

    @cached_property
    def tail_share(self) -> float:
        return float((self.weights.discounting * self.page.discount)[self.page.last].mean())

    @cached_property
    def method(self) -> Method:
        if not self.page.discount.any():
            return "wdr"
        if self.tail_share > _MATERIAL_TAIL:
            return "mdr"
        if (self.page.ratio == 1).all() or _apart(self.mdr, self.wdr) > _CONTRADICTION:
            return "wdr"
        # Weights average 1. If they are far short, the episodes that carry them are missing from the sample.
        complete = np.exp(np.minimum(self.weights.log_weight[self.page.last], 700)).mean() > 0.8
        precise = (
            self.wdr.leverage @ self.wdr.leverage <= _WDR_VARIANCE * self.mdr.leverage @ self.mdr.leverage
        )
        return "wdr" if complete and precise else "mdr"

    def value(self) -> Quantity:
        return _quantity(self.method, self.mdr, self.wdr)

    def gain(self, incumbent: "Headline", method: Method | None = None) -> Quantity:
        """Both sides use one method on the same resamples, so that what they share cancels."""
        method = method or ("mdr" if "mdr" in (self.method, incumbent.method) else "wdr")
        return _quantity(method, self.mdr - incumbent.mdr, self.wdr - incumbent.wdr)

    @cached_property
    def wdr(self) -> Linear:
        weights = self.weights
        leverage = weights.discounting * weights.normalised
        # A step that no episode supports counts as if it rested on one.
        abandoned = (weights.discounting**2).sum(where=~weights.supported[weights.step]) / weights.episodes
        visits = weights.discounting * weights.normalised_before
        return self._linear(self.estimators.wdr, leverage, visits, 0.0, abandoned)

    @cached_property
    def mdr(self) -> Linear:
        visits = self.page.visit_ratio / self.weights.episodes
        correction = float(self.estimators.mdr[0] - self.estimators.direct[0])
        return self._linear(self.estimators.mdr, visits * self.page.ratio, visits, correction)

    @cached_property
    def unsupported(self) -> float:
        """The share of the policy's decisions that the logs never make, if it is clearly above 0."""
        total = self.estimators.resamples.total
        shortfall = 1 - total(self.page.ratio) / total(np.ones(len(self.page)))
        return float(shortfall[0]) if shortfall[0] > _SHORTFALL * standard_error(shortfall) + 1e-4 else 0.0

    def _linear(
        self, replicates: Array, leverage: Array, visits: Array, correction: float, extra: float = 0
    ) -> Linear:
        estimators, page, users = self.estimators, self.page, self.estimators.resamples.users
        squares = leverage @ leverage + extra
        on_policy = (self.weights.discounting**2).sum() / self.weights.episodes
        effective = min(users, on_policy / squares) if leverage.any() else 0.0

        returns = returns_to_go(estimators.reward[:, None], page.discount, page.last)
        lowest, highest = min(returns.min(), replicates[0]), max(returns.max(), replicates[0])
        room = np.array([replicates[0] - lowest, highest - replicates[0]])
        slack = np.zeros(2)
        if self.unsupported:  # The unseen actions may be worth anything in the range of logged returns.
            mass = min(visits @ (1 - page.ratio), 1e6)
            credited = visits @ (estimators.v - page.ratio * estimators.q)
            slack = np.clip(
                [credited - mass * lowest, mass * highest - credited], self.unsupported * room, room
            )
        if effective < MIN_EFFECTIVE / 3:
            slack = room

        sides = np.maximum(estimators.residual * [[-1], [1]], 0)
        jumps = (sides**3).sum(1) / np.maximum((sides**2).sum(1), 1e-300)
        if np.ptp(page.reward[:, estimators.column]) == 0 and not returns.any():
            jumps = np.ones(2)  # Nothing has happened yet, so take the outcome for a count.
        return Linear(replicates, leverage, correction, jumps, slack, effective)


def _apart(mdr: Linear, wdr: Linear) -> float:
    """In standard errors; 0 if WDR is too thinly supported to object."""
    if wdr.effective < MIN_EFFECTIVE:
        return 0.0
    difference = mdr.replicates - wdr.replicates
    return float(abs(difference[0]) / max(standard_error(difference), 1e-300))


def _quantity(method: Method, mdr: Linear, wdr: Linear) -> Quantity:
    if method == "wdr":
        return Quantity(wdr)
    return Quantity(mdr, wdr if _apart(mdr, wdr) > _DOUBT else None)
