"""Soft actor-critic (arXiv:1812.05905). Nothing in it holds the policy to the logs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.algorithms.base import CONTINUOUS, Algorithm, Phase, Target, ValueSettings
from pipeline.core.actor_critic import (
    SoftImprovement,
    SquashedActor,
    Temperature,
    TwinCritics,
    soft_target,
)
from pipeline.core.networks import frozen_copy
from pipeline.core.targets import twin_loss
from pipeline.schema import Batch, Observation, Problem


@dataclass(frozen=True, kw_only=True)
class SACSettings(ValueSettings):
    alpha: float = 0.1  # The entropy's weight at first, in units of `Problem.step_scale`.
    learn_alpha: bool = True
    target_entropy: float = -1.0  # Per dimension of the action.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("alpha")


class SAC(Algorithm):
    Settings = SACSettings
    kinds = CONTINUOUS

    def __init__(self, settings: SACSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor, self.critics = (SquashedActor(problem, settings.hidden), TwinCritics(problem, settings.hidden))
        self.critics_target = frozen_copy(self.critics)
        self.temperature = Temperature(
            settings.alpha * problem.step_scale, settings.target_entropy * problem.action_width
        )
        self.noise_width = 2 * problem.action_width
        improve = SoftImprovement(self.actor, self.critics, self.temperature)
        self.phases = (
            Phase("critics", self.critic_loss, trains=self.critics),
            Phase("actor", improve.actor_loss, trains=self.actor),
        )
        if settings.learn_alpha:
            self.phases += (Phase("alpha", improve.alpha_loss, trains=self.temperature, pace=10),)
        self.targets = (Target(self.critics_target, follows=self.critics, rate=settings.target_rate),)

    def critic_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            action, log_prob = self.actor.sample(batch.next.state, self.draws(batch)[0])
            next_q = self.critics_target.at(batch.next, action)
            target = soft_target(batch.reward, batch.discount, next_q, log_prob, self.temperature.alpha)
        return twin_loss(self.critics.at(batch.now, batch.action), target)

    def policy(self, seen: Observation) -> Tensor:
        return self.actor.served(seen.state)
