"""Which estimator speaks for a policy, and how far it can be trusted. docs/evaluation.md gives the reasons."""

from functools import cached_property
from typing import Literal

import numpy as np

from pipeline.core.transitions import returns_to_go
from pipeline.evaluation.bootstrap import standard_error
from pipeline.evaluation.bounds import THIN, Linear, Quantity
from pipeline.evaluation.estimators import Estimators
from pipeline.evaluation.weights import effective_sample_size
from pipeline.schema import Array

Method = Literal["wdr", "mdr", "history_mdr"]

_MATERIAL_TAIL = 0.02  # Share of the discounted horizon that lies past the end of the logs.
_WDR_VARIANCE = 1.5  # WDR assumes less than MDR, so it is preferred at up to this multiple of the variance.
_DOUBT, _REFUTATION = 2.0, 4.0  # Standard errors between MDR and an estimator that assumes less.
_SHORTFALL = 3.0  # Standard errors by which the ratios must fall short of 1 to show unsupported actions.


class Headline:
    """Of one outcome under one policy."""

    def __init__(self, estimators: Estimators) -> None:
        self.estimators, self.weights, self.page = estimators, estimators.weights, estimators.page
        self.one_step = not self.page.discount.any()
        self.tail_share = float((self.weights.discounting * self.page.discount)[self.page.last].mean())

    def refutes_markov(self) -> bool:
        """Whether the past matters, beyond chance and by more than MDR's own error, once the state is known."""
        return not self.one_step and any(
            self.mdr.distance(other) > _REFUTATION and abs(self.mdr.value - other.value) > self.mdr.error
            for other in (self.history_mdr, self.wdr)
        )

    def method(self, markov: bool) -> Method:
        if self.tail_share > _MATERIAL_TAIL:  # WDR would leave the tails to the value model alone.
            return "mdr" if markov else "history_mdr"
        if self.one_step or not markov or (self.page.ratio == 1).all():
            return "wdr"
        # Weights average 1. If they are far short, the episodes that carry them are missing from the sample.
        complete = np.exp(np.minimum(self.weights.log_weight[self.page.last], 100)).mean() > 0.8
        precise = self.wdr.leverage @ self.wdr.leverage <= _WDR_VARIANCE * self.mdr.leverage @ self.mdr.leverage
        return "wdr" if complete and precise else "mdr"

    def quantity(self, method: Method, less: "Headline | None" = None) -> Quantity:
        """The value, or the gain over another policy: by one method on the same resamples, so that luck cancels."""

        def view(name: Method) -> Linear:
            own: Linear = getattr(self, name)
            return own - getattr(less, name) if less else own

        main = view(method)
        if method == "wdr":
            return Quantity(main)
        if method == "history_mdr":  # As much of the past may still be missing as has been found.
            main = main._replace(slack=main.slack + abs(main.value - view("mdr").value))
        history, wdr = view("history_mdr"), view("wdr")
        doubts = [history] * (main.distance(history) > _DOUBT)
        if (distance := main.distance(wdr)) > _DOUBT:  # WDR may be far noisier, so only its excess counts.
            doubts.append(
                main._replace(replicates=main.replicates + (wdr.value - main.value) * (1 - _DOUBT / distance))
            )
        return Quantity(main, tuple(doubts))

    @cached_property
    def wdr(self) -> Linear:
        weights = self.weights
        leverage, squares = (weights.discounting * weights.normalised, weights.discounting**2 / weights.episodes)
        # The variance against that of logs made by the policy. An unsupported step counts as resting on one.
        effective = squares.sum() / (leverage @ leverage + squares.sum(where=~weights.supported[weights.step]))
        visits = weights.discounting * weights.normalised_before
        return self._linear(self.estimators.wdr, leverage, visits, 0.0, effective * leverage.any())

    @cached_property
    def mdr(self) -> Linear:
        return self._marginalised(self.page.visit_ratio)

    @cached_property
    def history_mdr(self) -> Linear:
        return self._marginalised(self.page.history_visit_ratio)

    @cached_property
    def unsupported(self) -> float:
        """The share of the policy's decisions that the logs never make, if it is clearly above 0."""
        total = self.estimators.resamples.total
        shortfall = 1 - total(self.page.ratio) / total(np.ones(len(self.page)))
        return float(shortfall[0]) if shortfall[0] > _SHORTFALL * standard_error(shortfall) + 1e-4 else 0.0

    def _marginalised(self, visit_ratio: Array) -> Linear:
        replicates, visits = self.estimators.marginalised(visit_ratio), visit_ratio / self.weights.episodes
        leverage, correction = visits * self.page.ratio, float(replicates[0] - self.estimators.direct[0])
        effective = effective_sample_size(np.add.reduceat(leverage, np.flatnonzero(self.page.first)))
        return self._linear(replicates, leverage, visits, correction, effective)

    def _linear(self, replicates: Array, leverage: Array, visits: Array, correction: float, effective: float) -> Linear:
        estimators, page, value = self.estimators, self.page, replicates[0]
        effective = float(min(effective, estimators.resamples.users))
        returns = returns_to_go(estimators.reward[:, None], page.discount, page.last)
        lowest, highest = min(returns.min(), value), max(returns.max(), value)
        room, slack = np.array([value - lowest, highest - value]), np.zeros(2)
        if effective < THIN:
            slack = room
        elif self.unsupported:  # The unseen actions may be worth anything in the range of logged returns.
            mass, credited = visits @ (1 - page.ratio), visits @ (estimators.v - page.ratio * estimators.q)
            slack = np.clip([credited - mass * lowest, mass * highest - credited], self.unsupported * room, room)

        sides = np.maximum(estimators.residual * [[-1], [1]], 0)
        jumps = (sides**3).sum(1) / np.maximum((sides**2).sum(1), 1e-300)
        if not page.reward[:, estimators.column].any():  # Nothing has happened yet, so take it for a count.
            jumps, slack = np.ones(2), np.maximum(slack, self.unsupported + (effective < THIN))
        return Linear(replicates, leverage, correction, jumps, slack, effective)


def shared_method(*methods: Method) -> Method:
    """For a gain: WDR only if it serves both sides."""
    return next((method for method in methods if method != "wdr"), "wdr")
