"""Discrete BCQ (arXiv:1910.01708): Q-learning over the actions that the logs support."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.algorithms.base import CHOICES, Algorithm, Phase, Target, ValueSettings
from pipeline.core.networks import ActionValues, Actor, frozen_copy
from pipeline.core.policies import choose
from pipeline.core.targets import greedy_value, supported, td_loss
from pipeline.schema import Batch, Observation, Problem


@dataclass(frozen=True, kw_only=True)
class BCQSettings(ValueSettings):
    min_ratio: float = 0.3  # An action must be this likely, relative to the likeliest allowed one.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, 1, "min_ratio")


class BCQ(Algorithm):
    Settings = BCQSettings
    kinds = CHOICES

    def __init__(self, settings: BCQSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.behavior = Actor(problem, settings.hidden)
        self.q = ActionValues(problem, settings.hidden, start=problem.level[:1])
        self.q_target = frozen_copy(self.q)
        self.phases = (
            Phase("behavior", self.behavior_loss, trains=self.behavior),
            Phase("q", self.q_loss, trains=self.q),
        )
        self.targets = (Target(self.q_target, follows=self.q, rate=settings.target_rate),)

    def behavior_loss(self, batch: Batch) -> Tensor:
        return -self.behavior.log_prob(batch.now, batch.action).mean()

    def q_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            chooser, valuer = (q(batch.next).squeeze(1) for q in (self.q, self.q_target))
            target = batch.reward + batch.discount * greedy_value(chooser, valuer, self._supported(batch.next))
        return td_loss(self.q.at(batch.now, batch.action).squeeze(1), target)

    def policy(self, seen: Observation) -> Tensor:
        return choose(self.q(seen).squeeze(1), self._supported(seen))

    def _supported(self, seen: Observation) -> Tensor:
        return supported(self.behavior.log_probabilities(seen), seen.allowed, self.settings.min_ratio)
