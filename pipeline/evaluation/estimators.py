"""Off-policy estimators, as pure functions of a sorted page. Each returns bootstrap replicates.

Sequential DR is from arXiv:1511.03722, its weighted form from arXiv:1604.00923, and the marginalised one
from arXiv:1910.07186. With one step per episode they are the usual bandit estimators.
"""

from functools import cached_property

import numpy as np

from pipeline.evaluation import magic
from pipeline.evaluation.weights import Weights, quotient
from pipeline.schema import Array


class Estimators:
    """Of one outcome: column 0 is the reward, and the metrics follow."""

    def __init__(self, weights: Weights, column: int = 0) -> None:
        page = self.page = weights.page
        self.weights, self.resamples, self.column = weights, weights.resamples, column
        self.q, self.v = page.q[:, column].astype(float), page.v[:, column].astype(float)
        # A truncated episode's tail comes from the model, and the episode then counts as ended.
        self.reward = page.reward[:, column] + page.discount * page.tail_value[:, column]
        self.residual = self.reward + page.discount * np.roll(self.v, -1) * ~page.last - self.q

    def per_episode(self, values: Array) -> Array:
        return np.asarray(self.resamples.total(values) / self.resamples.total(self.page.first))

    def all(self) -> dict[str, Array | None]:
        """The return per episode, by every estimator. None where no logged action supports the policy."""
        page, weights = self.page, self.weights
        gathered = weights.discounting * self.reward
        episode = np.cumsum(page.first) - 1
        with np.errstate(over="ignore", invalid="ignore"):  # A product of many ratios may overflow.
            weight = np.exp(weights.log_weight)
            weighted = {
                "ips": self.per_episode(weight * gathered),
                "snips": self.snips,
                "dr": self.direct + self.per_episode(weight * weights.discounting * self.residual),
                "wdr": self.wdr,
                "magic": self.magic,
                "mdr": self.marginalised(page.visit_ratio),
                "history_mdr": self.marginalised(page.history_visit_ratio),
            }
            final = weights.final[episode]
            whole = {
                "trajectory_ips": self.per_episode(weight[page.last][episode] * gathered),
                "trajectory_snips": quotient(
                    self.resamples.total(final * gathered), self.resamples.total(final * page.first)
                ),
            }
        return {
            "direct": self.direct,
            **(weighted if weights.supported[0] else dict.fromkeys(weighted)),
            **(whole if weights.supported[-1] else dict.fromkeys(whole)),
        }

    def per_decision(self) -> dict[str, Array | None]:
        """The reward of one decision in the logged states, which ignores where the policy would lead."""
        page, total = self.page, self.resamples.total
        reward, model = page.reward[:, self.column], page.model_reward[:, self.column]
        rows = total(np.ones(len(page)))
        direct = total(page.policy_reward[:, self.column]) / rows
        weighted = {
            "ips": total(page.ratio * reward) / rows,
            "snips": quotient(total(page.ratio * reward), total(page.ratio)),
            "dr": direct + total(page.ratio * (reward - model)) / rows,
        }
        return {
            "direct": direct if model.any() else None,
            **(weighted if page.ratio.any() else dict.fromkeys(weighted)),
        }

    @cached_property
    def direct(self) -> Array:
        return self.per_episode(self.v * self.page.first)

    @cached_property
    def snips(self) -> Array:
        return np.asarray(self._weighted_sums(self.weights.discounting * self.weights.normalised * self.reward)[-1])

    @cached_property
    def wdr(self) -> Array:
        return np.asarray(self._partial[-1])

    def marginalised(self, visit_ratio: Array) -> Array:
        return np.asarray(self.direct + self.per_episode(visit_ratio * self.page.ratio * self.residual))

    @cached_property
    def magic(self) -> Array:
        page, weights, resamples = self.page, self.weights, self.resamples
        start = self.v * page.first / weights.episodes
        by_step = resamples.by_step(weights.discounting * weights.normalised * self.residual, weights.step)
        cuts = magic.horizons(by_step.shape[0])
        terms = resamples.by_unit(start) + (np.arange(by_step.shape[0]) < cuts[:, None]) @ by_step
        deviations = terms - terms.sum(1, keepdims=True) * resamples.by_unit(page.first) / weights.episodes
        interval = np.quantile(self.wdr[1:], [0.05, 0.95])
        pairs = zip(magic.covariances(deviations.T, resamples.counts), self._partial.T, strict=True)
        return np.array([magic.blend(covariance, magic.bias(g, interval)) @ g for covariance, g in pairs])

    @cached_property
    def _partial(self) -> Array:
        """[J, B] Estimates that trust the weights for each of `magic.horizons`, and the model after that."""
        weights = self.weights
        return np.asarray(self.direct + self._weighted_sums(weights.discounting * weights.normalised * self.residual))

    def _weighted_sums(self, terms: Array) -> Array:
        """[J, B] Sums of `terms` [n] over the steps before each horizon, normalised anew in each resample."""
        by_step, blocks = self.resamples.by_step(terms, self.weights.step), []
        for counts in self.resamples.blocks(by_step.shape[0]):
            sums = quotient(by_step @ counts, self.weights.normalisers(counts)).cumsum(0)
            blocks.append(np.vstack([np.zeros(counts.shape[1]), sums])[magic.horizons(len(sums))])
        return np.hstack(blocks)
