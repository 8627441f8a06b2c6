"""Importance weights along episodes of any length, in float64 logs."""

import numpy as np

from pipeline.core.transitions import returns_to_go
from pipeline.evaluation.bootstrap import Resamples
from pipeline.evaluation.page import Page
from pipeline.schema import Array


def effective_sample_size(weights: Array) -> float:
    weights = weights / max(weights.max(), 1e-300)
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def quotient(top: Array, bottom: Array) -> Array:
    """0 where `bottom` is: weights that are all 0 stay 0."""
    return np.asarray(top / np.where(bottom > 0, bottom, np.inf))


class Weights:
    """A finished episode goes on with a ratio of 1, so it keeps its final weight in every later normaliser."""

    def __init__(self, page: Page, resamples: Resamples) -> None:
        self.page, self.resamples, self.step = page, resamples, page.sequence_number
        self.episodes = int(page.first.sum())
        self.discounting = self.before(np.exp(self._log_product(page.discount)), 1.0)  # Up to the row.
        self.log_weight = self._log_product(page.ratio)

        # The log of each step's total weight, over the episodes that are running and those that are over.
        running, ending = np.full((2, self.step.max() + 1), -np.inf)
        np.logaddexp.at(running, self.step, self.log_weight)
        np.logaddexp.at(ending, self.step[page.last], self.log_weight[page.last])
        total = np.logaddexp(running, np.append(-np.inf, np.logaddexp.accumulate(ending)[:-1]))
        self.supported = np.isfinite(total)  # [T]
        self._log_total = np.where(self.supported, total, 0.0)
        self.normalised = np.exp(self.log_weight - self._log_total[self.step])
        self.normalised_before = self.before(self.normalised, 1 / self.episodes)
        self.final = np.exp(self.log_weight[page.last] - self._log_total[-1])  # [N], normalised
        self._running = resamples.by_step(self.normalised, self.step)
        self._ending = resamples.by_step(self.normalised * page.last, self.step)

    def before(self, values: Array, at_start: float) -> Array:
        """Each row's value on the row before it."""
        return np.where(self.page.first, at_start, np.roll(values, 1))

    def normalisers(self, counts: Array) -> Array:
        """[T, B] Each step's total of `normalised` in each resample."""
        carry = np.append(0.0, np.exp(np.minimum(-np.diff(self._log_total), 700)))
        ended = np.roll(self._ending @ counts, 1, axis=0) * carry[:, None]
        over = returns_to_go(ended[::-1], carry[::-1], np.zeros(len(carry), bool))[::-1]
        return np.asarray(self._running @ counts + over)

    def _log_product(self, factors: Array) -> Array:
        """The log of the running product within each episode."""
        start = np.arange(len(factors)) - self.step

        def running(terms: Array) -> Array:
            total = np.cumsum(terms)
            return np.asarray(total - (total - terms)[start])

        return np.where(running(factors == 0) > 0, -np.inf, running(np.log(np.where(factors > 0, factors, 1.0))))
