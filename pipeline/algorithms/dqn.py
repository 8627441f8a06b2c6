"""DQN (arXiv:1312.5602) for discrete and parametric actions, as in Horizon (arXiv:1811.00260)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pipeline.algorithms.base import CHOICES, Algorithm, Phase, Target, ValueSettings
from pipeline.core.networks import ActionValues, frozen_copy
from pipeline.core.policies import choose
from pipeline.core.targets import ErrorKind, greedy_value, td_loss
from pipeline.schema import Batch, Observation, Problem


@dataclass(frozen=True, kw_only=True)
class DQNSettings(ValueSettings):
    serving_only = (*ValueSettings.serving_only, "temperature")

    target: Literal["double", "max", "sarsa"] = "double"
    loss: ErrorKind = "squared"
    temperature: float = 0.0  # Of a softmax over Q, in the reward's units. 0 is greedy.
    reward_model: bool = False  # Also predict each action's one-step reward and metrics.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, torch.inf, "temperature")


class DQN(Algorithm):
    Settings = DQNSettings
    kinds = CHOICES

    def __init__(self, settings: DQNSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.q = ActionValues(problem, settings.hidden, start=problem.level[:1])
        self.q_target = frozen_copy(self.q)
        self.phases = (Phase("q", self.q_loss, trains=self.q),)
        self.targets = (Target(self.q_target, follows=self.q, rate=settings.target_rate),)
        if settings.reward_model:
            self.outcomes = ActionValues(problem, settings.hidden, start=[0.0] * len(problem.scale))
            self.phases += (Phase("reward_model", self.outcome_loss, trains=self.outcomes),)

    def q_loss(self, batch: Batch) -> Tensor:
        q = self.q.at(batch.now, batch.action).squeeze(1)
        with torch.no_grad():
            target = batch.reward + batch.discount * self.next_value(batch)
        if self.settings.target == "sarsa":  # Skip rows that bootstrap, but have no next action to do it by.
            target = torch.where(batch.has_next_action | (batch.discount == 0), target, q.detach())
        return td_loss(q, target, self.settings.loss)

    def next_value(self, batch: Batch) -> Tensor:
        if self.settings.target == "sarsa":
            return self.q_target.at(batch.next, batch.next_action).squeeze(1)
        valuer = self.q_target(batch.next).squeeze(1)
        chooser = self.q(batch.next).squeeze(1) if self.settings.target == "double" else valuer
        return greedy_value(chooser, valuer, batch.next.allowed)

    def outcome_loss(self, batch: Batch) -> Tensor:
        return td_loss(self.outcomes.at(batch.now, batch.action), batch.outcome)

    def policy(self, seen: Observation) -> Tensor:
        return choose(self.q(seen).squeeze(1), seen.allowed, self.settings.temperature / self.problem.scale[0])

    def predicted_outcomes(self, seen: Observation) -> Tensor | None:
        if not self.settings.reward_model:
            return None
        return self.outcomes.forward(seen) * torch.tensor(self.problem.scale).unsqueeze(1)
