"""Implicit Q-learning (arXiv:2110.06169): it never asks the value of an action that was not logged."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pipeline.algorithms.base import Algorithm, Loss, Phase, Target, ValueSettings, likeliest
from pipeline.core.actor_critic import TwinCritics
from pipeline.core.networks import Actor, StateValue, frozen_copy
from pipeline.core.targets import capped_exp, expectile_loss, twin_loss, weighted_cloning_loss
from pipeline.schema import Batch, Observation, Problem


@dataclass(frozen=True, kw_only=True)
class IQLSettings(ValueSettings):
    expectile: float = 0.7
    beta: float = 3.0  # How sharply the actor prefers advantages, measured in `Problem.step_scale`.
    max_weight: float = 100.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, 1, "expectile")
        self.require_positive("beta", "max_weight")


class IQL(Algorithm):
    Settings = IQLSettings

    def __init__(self, settings: IQLSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor, self.value = Actor(problem, settings.hidden), StateValue(problem, settings.hidden)
        self.critics = TwinCritics(problem, settings.hidden)
        self.critics_target = frozen_copy(self.critics)
        self.phases = (
            # The two share one advantage and no weights, so one step serves both.
            Phase("value_and_actor", self.value_and_actor_loss, trains=nn.ModuleList([self.value, self.actor])),
            Phase("critics", self.critic_loss, trains=self.critics),
        )
        self.targets = (Target(self.critics_target, follows=self.critics, rate=settings.target_rate),)

    def value_and_actor_loss(self, batch: Batch) -> Loss:
        settings = self.settings
        advantage = self.critics_target.at(batch.now, batch.action).amin(0) - self.value(batch.now)
        value = expectile_loss(advantage, settings.expectile)
        weight = capped_exp(settings.beta * advantage.detach() / self.problem.step_scale, settings.max_weight)
        actor = weighted_cloning_loss(weight, self.actor.log_prob(batch.now, batch.action))
        return {"loss": value + actor, "value": value, "actor": actor}

    def critic_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            target = batch.reward + batch.discount * self.value(batch.next)
        return twin_loss(self.critics.at(batch.now, batch.action), target)

    def policy(self, seen: Observation) -> Tensor:
        return likeliest(self.actor(seen), seen)
