"""Critic regularised regression (arXiv:2006.15134): clone the logged actions that beat the policy's own.

With exponential weights it is AWAC (arXiv:2006.09359).
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pipeline.algorithms.base import Algorithm, Phase, Target, ValueSettings, likeliest
from pipeline.core.networks import ActionValues, Actor, frozen_copy
from pipeline.core.targets import capped_exp, td_loss, weighted_cloning_loss
from pipeline.schema import Batch, Observation, Problem

_DRAWS = 4  # Continuous actions in an expectation.


@dataclass(frozen=True, kw_only=True)
class CRRSettings(ValueSettings):
    weights: Literal["exponential", "binary"] = "exponential"
    temperature: float = 0.3  # In units of `Problem.step_scale`.
    max_weight: float = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("temperature", "max_weight")


class CRR(Algorithm):
    Settings = CRRSettings

    def __init__(self, settings: CRRSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor = Actor(problem, settings.hidden)
        self.q = ActionValues(problem, settings.hidden, start=problem.level[:1])
        self.q_target = frozen_copy(self.q)
        self.noise_width = _DRAWS * problem.action_width * (problem.kind == "continuous")
        self.phases = (Phase("q", self.q_loss, trains=self.q), Phase("actor", self.actor_loss, trains=self.actor))
        self.targets = (Target(self.q_target, follows=self.q, rate=settings.target_rate),)

    def q_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_value = self.q_target.expected(batch.next, self.actor(batch.next), batch.noise)
        return td_loss(self.q.at(batch.now, batch.action).squeeze(1), batch.reward + batch.discount * next_value)

    def actor_loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        with torch.no_grad():
            value = self.q.expected(batch.now, self.actor(batch.now), batch.noise)
            advantage = (self.q.at(batch.now, batch.action).squeeze(1) - value) / self.problem.step_scale
            weight = (
                advantage > 0
                if settings.weights == "binary"
                else capped_exp(advantage / settings.temperature, settings.max_weight)
            )
        return weighted_cloning_loss(weight, self.actor.log_prob(batch.now, batch.action))

    def policy(self, seen: Observation) -> Tensor:
        return likeliest(self.actor(seen), seen)
