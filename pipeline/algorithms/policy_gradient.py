"""Policy gradients under six transforms of the return, with a critic estimated in one of six ways.

The variants are those that PANDROIDE (github.com/DamienLegros/PANDROIDE) compares.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pipeline.algorithms.base import Algorithm, Frames, GradientSettings, Phase, SharedLoss
from pipeline.core.networks import ActionValues, Actor, StateValue
from pipeline.core.returns import (
    Ratios,
    Steps,
    Transform,
    importance_ratios,
    mean_and_std,
    moments,
    step_weights,
    weight_diagnostics,
)
from pipeline.core.trajectory import map_leaves, slice_from, slice_to, to_transition
from pipeline.errors import require
from pipeline.schema import Observation, Problem

_MINIBATCH, _MONTE_CARLO_PASSES = 64, 20


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(GradientSettings):
    returns: Transform = "baseline"
    critic: Literal["td", "mc", "nstep"] | None = "td"  # Without one, a return stops where its log does.
    critic_from: Literal["batch", "dataset"] = "dataset"
    critic_of: Literal["state", "action"] = "state"  # V(s) or Q(s, a).
    n: int = 5  # Of both `nstep`s.
    beta: float = 0.1  # Of the `beta` transform, in the reward's units.
    max_weight: float = 100.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("n", "beta", "max_weight")
        require(
            bool(self.critic) or self.returns not in ("baseline", "nstep"), f"returns: {self.returns} needs a critic"
        )

    @property
    def stops_at_truncation(self) -> bool:
        return not self.critic or self.returns == "sum"

    @property
    def needs_propensities(self) -> bool:
        return super().needs_propensities and (self.returns != "beta" or bool(self.critic))


class Regression(NamedTuple):
    """Rows for one step of the critic."""

    seen: Observation
    action: Tensor
    target: Tensor
    weight: Tensor  # 0 on padding.


class Scored(NamedTuple):
    """A batch's steps [B, T], under the current networks."""

    log_prob: Tensor
    value: Tensor
    valid: Tensor
    ratios: Ratios
    steps: Steps


class PolicyGradient(Algorithm):
    Settings = PolicyGradientSettings
    batches = "episodes"

    def __init__(self, settings: PolicyGradientSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor = Actor(problem, settings.hidden, least_std=settings.bandwidth)
        self.noise_width = 1 + problem.action_width * (problem.kind == "continuous")
        self.phases = (Phase("actor", self.actor_loss, trains=self.actor),)
        if settings.critic:
            by_action = settings.critic_of == "action"
            self.critic = (
                ActionValues(problem, settings.hidden, problem.level[:1])
                if by_action
                else StateValue(problem, settings.hidden)
            )
            split = self.by_episode if settings.critic_from == "batch" else self.by_minibatch
            self.phases = (Phase("critic", self.critic_loss, trains=self.critic, split=split), *self.phases)

    def actor_loss(self, batch: Frames) -> SharedLoss:
        settings, (log_prob, value, valid, ratios, steps) = self.settings, self.score(batch)
        beta = settings.beta / self.problem.scale[0]
        weight = step_weights(
            settings.returns, steps, ratios.reaching, value, n=settings.n, beta=beta, cap=settings.max_weight
        )
        if settings.returns == "normalize":
            totals = moments(steps.full_return(), valid)
            yield totals  # Of the batch over all workers.
            mean, std = mean_and_std(totals)
            weight = (weight - ratios.reaching * mean) / torch.where(std > 0, std, 1.0)
        return {"loss": -(valid * weight * log_prob).sum() / len(valid), **weight_diagnostics(ratios, valid)}

    def critic_loss(self, rows: Regression) -> Tensor:
        estimate = (
            self.critic.at(rows.seen, rows.action).squeeze(1)
            if isinstance(self.critic, ActionValues)
            else self.critic(rows.seen)
        )
        loss: Tensor = (rows.weight * (estimate - rows.target).square()).sum() / (rows.weight > 0).sum().clamp(min=1)
        return loss

    def by_episode(self, batch: Frames) -> Iterator[Regression]:
        """A step for each episode, whose targets come from the critic as the steps before it left it."""
        for episode in range(len(batch.noise)):
            yield self.regression(slice_to(slice_from(batch, 0, episode), 0, 1))

    def by_minibatch(self, batch: Frames) -> Iterator[Regression]:
        """Shuffled minibatches of all the episodes' rows, whose targets are computed once."""
        rows, noise = self.regression(batch), batch.noise[:, :-1, 0].flatten()
        # Shapes are fixed, so a pass has the expected number of rows, and goes round if there are fewer.
        count = math.ceil(len(batch.noise) * self.problem.episode_length / _MINIBATCH)
        place = torch.arange(count * _MINIBATCH, device=noise.device) % (rows.weight > 0).sum().clamp(min=1)
        for turn in range(_MONTE_CARLO_PASSES if self.settings.critic == "mc" else 1):
            order = torch.where(rows.weight > 0, noise.roll(turn), torch.inf).argsort()
            for index in order[place].split(_MINIBATCH):
                yield map_leaves(partial(torch.index_select, dim=0, index=index), rows)

    @torch.no_grad()
    def regression(self, batch: Frames) -> Regression:
        settings, (_, _, valid, ratios, steps) = self.settings, self.score(batch)
        target = (
            steps.full_return()
            if settings.critic == "mc"
            else steps.n_step_return(1 if settings.critic == "td" else settings.n)
        )
        # A state's value averages over the policy's actions; an action's value is already given its action.
        own = ratios.within if settings.correction == "product" else ratios.reaching
        weight = valid * (own.clamp(1e-12, settings.max_ratio) if settings.critic_of == "state" else 1.0)
        now, (action, _), _ = to_transition(batch.trajectory)
        return map_leaves(lambda leaf: leaf.flatten(0, 1), Regression(now.observation, action, target, weight))

    def score(self, batch: Frames) -> Scored:
        trajectory, shape = batch.trajectory, batch.trajectory.reward.shape
        seen, action, noise = map_leaves(
            lambda leaf: leaf.flatten(0, 1), (trajectory.observation, trajectory.action, batch.noise)
        )
        with torch.no_grad():
            value = self.state_value(seen, noise[:, 1:]).view(shape)
        steps = slice_to(trajectory, 1, -1)
        valid = ~steps.is_boundary
        log_prob = torch.where(valid, self.actor.log_prob(seen, action).view(shape)[:, :-1], 0.0)
        correction: Any = self.settings.correction if self.settings.needs_propensities else "none"
        ratios = importance_ratios(
            torch.where(valid, log_prob - steps.policy_info.log(), 0.0), correction, self.settings.max_ratio
        )
        return Scored(
            log_prob,
            value[:, :-1],
            valid,
            ratios,
            Steps(steps.reward, steps.discount, steps.is_last, value[:, 1:], ratios.within),
        )

    def state_value(self, seen: Observation, noise: Tensor) -> Tensor:
        if not self.settings.critic:
            return seen.state.new_zeros(len(seen.state))
        if isinstance(self.critic, ActionValues):
            return self.critic.expected(seen, self.actor(seen), noise)
        return self.critic.forward(seen)

    def policy(self, seen: Observation) -> Tensor:
        return self.actor.forward(seen)
