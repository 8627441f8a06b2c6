"""Conservative Q-learning (arXiv:2006.04779): values are pushed down, except where the logs hold them up."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.algorithms.base import CHOICES, CONTINUOUS, Algorithm, Loss, Phase, Target, ValueSettings, exactly
from pipeline.core.actor_critic import (
    SoftImprovement,
    SquashedActor,
    Temperature,
    TwinCritics,
    sampled_cql_penalty,
    twin_target,
)
from pipeline.core.networks import ActionValues, frozen_copy, pick
from pipeline.core.policies import choose
from pipeline.core.targets import cql_penalty, greedy_value, td_loss, twin_loss
from pipeline.schema import Batch, Observation, Problem


@dataclass(frozen=True, kw_only=True)
class CQLSettings(ValueSettings):
    alpha: float = 1.0  # The penalty's weight, with values measured in `Problem.step_scale`.
    draws: int = 4  # Continuous: actions from each of three distributions, to estimate the penalty.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, torch.inf, "alpha")
        self.require_positive("draws")


class CQL(Algorithm):
    """Over double DQN."""

    Settings = CQLSettings
    kinds = CHOICES

    def __init__(self, settings: CQLSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.q = ActionValues(problem, settings.hidden, start=problem.level[:1])
        self.q_target = frozen_copy(self.q)
        self.phases = (Phase("q", self.q_loss, trains=self.q),)
        self.targets = (Target(self.q_target, follows=self.q, rate=settings.target_rate),)

    def q_loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            chooser, valuer = (q(batch.next).squeeze(1) for q in (self.q, self.q_target))
            target = batch.reward + batch.discount * greedy_value(chooser, valuer, batch.next.allowed)
        values, unit = self.q(batch.now).squeeze(1), self.problem.step_scale
        error = td_loss(pick(values, batch.action), target) / unit**2
        penalty = cql_penalty(values / unit, batch.now.allowed, batch.action)
        return {"loss": error + self.settings.alpha * penalty, "td": error, "penalty": penalty}

    def policy(self, seen: Observation) -> Tensor:
        return choose(self.q(seen).squeeze(1), seen.allowed)


class ContinuousCQL(Algorithm):
    """Over SAC, with no entropy in the target, as in the authors' code."""

    Settings = CQLSettings
    kinds = CONTINUOUS

    def __init__(self, settings: CQLSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor, self.critics = (SquashedActor(problem, settings.hidden), TwinCritics(problem, settings.hidden))
        self.critics_target = frozen_copy(self.critics)
        self.temperature = Temperature(0.1 * problem.step_scale, target_entropy=-problem.action_width)
        self.noise_width = (2 + 3 * settings.draws) * problem.action_width
        improve = SoftImprovement(self.actor, self.critics, self.temperature)
        self.phases = (
            Phase("critics", self.critic_loss, trains=self.critics),
            Phase("actor", improve.actor_loss, trains=self.actor),
            Phase("alpha", improve.alpha_loss, trains=self.temperature, pace=10),
        )
        self.targets = (Target(self.critics_target, follows=self.critics, rate=settings.target_rate),)

    def critic_loss(self, batch: Batch) -> Loss:
        noise, unit = self.draws(batch), self.problem.step_scale
        with torch.no_grad():
            next_action, _ = self.actor.sample(batch.next.state, noise[0])
            target = twin_target(batch.reward, batch.discount, self.critics_target.at(batch.next, next_action))
        q = self.critics.at(batch.now, batch.action)
        error = twin_loss(q, target) / unit**2
        penalty = sampled_cql_penalty(self.critics, self.actor, batch.now.state, batch.next.state, q, noise[2:], unit)
        return {"loss": error + self.settings.alpha * penalty, "td": error, "penalty": penalty}

    def policy(self, seen: Observation) -> Tensor:
        return exactly(self.actor.served(seen.state)[:, 0])
