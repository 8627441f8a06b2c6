"""Pessimistic fitted Q iteration (arXiv:2012.15085), with its constants measured from the data.

Q is fitted apart on two halves of the rows. Their disagreement gives the standard error by which an action is
marked down, the more so the more seldom it is logged. One fit serves a policy for any `caution` and `temperature`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pipeline.algorithms.base import CHOICES, CONTINUOUS, Algorithm, Loss, Phase, SharedLoss, Target, ValueSettings
from pipeline.core.actor_critic import TwinCritics, twin_target
from pipeline.core.landmarks import Table
from pipeline.core.networks import ActionValues, Actor, frozen_copy, mlp, pick
from pipeline.core.policies import Gaussian, choose, masked_log_softmax, masked_softmax
from pipeline.core.stacking import Scales, Stack, halves, of_other_half, of_own_half
from pipeline.core.targets import greedy_value, td_loss
from pipeline.schema import Batch, Observation, Problem

_MOST_CAUTION, _MOST_TEMPERATURE = 3.0, 2.0
_PRIOR_ROWS = 100  # A table's advantage is half believed after this many rows.


@dataclass(frozen=True, kw_only=True)
class PessimisticSettings(ValueSettings):
    serving_only = (*ValueSettings.serving_only, "caution", "temperature", "stay")

    hidden: tuple[int, ...] = (128, 128)
    learning_rate: float = 2e-3
    caution: float = 1.0  # Standard errors taken off each advantage.
    temperature: float = 0.0  # 0 is greedy. At 1, a typical advantage multiplies a logged probability by e.
    stay: float = 0.0  # Not continuous: the share that is the logging policy, to keep trying what it found plausible.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, _MOST_CAUTION, "caution")
        self.require_between(0, _MOST_TEMPERATURE, "temperature")
        self.require_between(0, 1, "stay")


class Pessimistic(Algorithm):
    """Q is a stack of four models: a network, a linear one, one that ignores the state, and a table."""

    Settings = PessimisticSettings
    kinds = CHOICES
    folds = 2
    logged: Tensor  # [A] bool

    def __init__(self, settings: PessimisticSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        level = problem.level[0]
        # A network's second output models the logging policy. The other models have an output for each half.
        self.networks = nn.ModuleList(ActionValues(problem, settings.hidden, start=(level, 0.0)) for _ in range(2))
        self.linear, self.stateless = (ActionValues(problem, (), start=(level, level)) for _ in range(2))
        self.table, self.stack, self.scales = Table(problem, 2), Stack(4), Scales(problem)
        self.register_buffer("logged", torch.ones(problem.choices, dtype=torch.bool))
        self.phases = (
            Phase("q", self.q_loss, trains=nn.ModuleList([self.networks, self.linear, self.stateless, self.table])),
            Phase("stack", self.stack_loss, trains=self.stack, when=lambda step: step % 5 == 0, pace=50),
        )

    def look_at(self, batch: Batch) -> None:
        self.table.cells.place(batch.now.state)
        self.logged.copy_(batch.action.bincount(minlength=self.problem.choices) > 0)

    def note(self, seen: Observation) -> Tensor:
        return self.table.cells.forward(seen.state)

    def q_loss(self, batch: Batch) -> Loss:
        outputs = [network(seen) for network, seen in zip(self.networks, halves(batch.now), strict=True)]
        q, logits = torch.cat(outputs).unbind(1)
        plain = torch.stack([pick(model, batch.action) for model in self.plain_models(batch.now, batch.note)], 1)
        q = torch.column_stack([pick(q, batch.action), of_own_half(plain)])
        self._target = self.target(batch)  # The stack's too.
        error = (q - self._target.unsqueeze(1)).square().mean(0).sum()
        prior = _PRIOR_ROWS / 2 * self.table.own.square().sum() / self.problem.transitions
        rivals = batch.now.allowed
        if self.problem.items:  # A new item was not passed over, so it is taken to be as likely as those like it.
            rivals = (rivals & self.logged).scatter(1, batch.action.unsqueeze(1), True)
        cloning = -pick(masked_log_softmax(logits, rivals), batch.action).mean()
        return {"loss": error + prior + 0.1 * cloning, "td": error, "cloning": cloning}

    def stack_loss(self, batch: Batch) -> SharedLoss:
        with torch.no_grad():
            q, logging = self.opinions(batch.now, batch.note)
        value, advantage = self.stack(q, logging)
        advantage = pick(advantage, batch.action)
        yield from self.scales.measure(advantage, pick(logging, batch.action).mean((1, 2)))
        prior = self.stack.credulity / self.problem.transitions
        return td_loss(of_other_half(value.squeeze(2) + advantage), self._target) + prior

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        if self.problem.horizon == 1:
            return batch.reward
        q, advantage, error, _ = self.judge(batch.next, batch.next_note)
        return batch.reward + batch.discount * greedy_value(advantage - error, q, batch.next.allowed)

    def plain_models(self, seen: Observation, cell: Tensor) -> list[Tensor]:  # [B, 2, A] each
        # Unless each row has its own candidates, one row does for all.
        rows = seen.state if self.problem.kind == "parametric" else seen.state[:1]
        linear, stateless = self.linear(seen), self.stateless(seen._replace(state=torch.zeros_like(rows)))
        return [linear, stateless.expand_as(linear), self.table(seen, cell)]

    def opinions(self, seen: Observation, cell: Tensor) -> tuple[Tensor, Tensor]:
        """By half: each model's Q [B, 4, 2, A], and the logging policy [B, 1, 2, A]."""
        q, logits = torch.stack([network(seen) for network in self.networks], 2).unbind(1)
        logging = masked_softmax(logits, seen.allowed.unsqueeze(1)).clamp(min=1e-12)
        return torch.stack([q, *self.plain_models(seen, cell)], 1), logging.unsqueeze(1)

    def judge(self, seen: Observation, cell: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[B, A] each: Q, the advantage, its standard error, and the logging policy."""
        q, logging = (both[:, :, :1].lerp(both[:, :, 1:], 0.5) for both in self.opinions(seen, cell))
        value, advantage, logging = (x.squeeze(1) for x in (*self.stack(q, logging), logging.squeeze(1)))
        return value + advantage, advantage, self.scales.error / logging.sqrt(), logging

    def served(self, seen: Observation, servings: Sequence[PessimisticSettings]) -> list[Tensor]:
        _, advantage, error, logging = self.judge(seen, self.note(seen))
        found, spread = [], self.scales.spread
        for each in servings:
            bound = advantage - each.caution * error
            tilted = choose(bound / spread + each.temperature * logging.log(), seen.allowed, each.temperature)
            found.append((1 - each.stay) * tilted + each.stay * logging * seen.allowed)
        return found

    def policy(self, seen: Observation) -> Tensor:
        return self.served(seen, [self.settings])[0]

    def policy_for_each(self, seen: Observation, servings: Sequence[PessimisticSettings]) -> list[Tensor]:
        """A subclass may have a `policy` of its own."""
        return self.served(seen, servings) if self.is_built_in else super().policy_for_each(seen, servings)


class ContinuousPessimistic(Algorithm):
    """An actor seeks the same policy. It is told the caution and the temperature, and learns all of them."""

    Settings = PessimisticSettings
    kinds = CONTINUOUS
    folds = 2

    def __init__(self, settings: PessimisticSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.critics, self.logging = TwinCritics(problem, settings.hidden), Actor(problem, settings.hidden)
        self.critics_target, self.scales = frozen_copy(self.critics), Scales(problem)
        self.actor = mlp(problem.state_width + 2, settings.hidden, 2 * problem.action_width)
        self.noise_width = 4 * problem.action_width
        self.phases = (
            Phase("critics", self.critic_loss, trains=nn.ModuleList([self.critics, self.logging])),
            Phase("actor", self.actor_loss, trains=self.actor, when=lambda step: step % 2 == 0),
        )
        self.targets = (Target(self.critics_target, follows=self.critics, rate=settings.target_rate),)

    def critic_loss(self, batch: Batch) -> Loss:
        target = batch.reward
        if self.problem.horizon > 1:
            with torch.no_grad():
                action = self.served(batch.next, caution=1.0, temperature=0.0)[:, 0]
                target = twin_target(batch.reward, batch.discount, self.critics_target.at(batch.next, action))
        pieces = zip((self.critics.first, self.critics.second), halves(batch.now), batch.action.chunk(2), strict=True)
        error = td_loss(torch.cat([critic.at(seen, action).squeeze(1) for critic, seen, action in pieces]), target)
        cloning = -self.logging.log_prob(batch.now, batch.action).mean()
        return {"loss": error + cloning, "td": error, "cloning": cloning}

    def actor_loss(self, batch: Batch) -> SharedLoss:
        seen, noise = batch.now, self.draws(batch)
        with torch.no_grad():
            logging = Gaussian.of(self.logging(seen))
            q = self.critics.of(seen.state, torch.stack([batch.action, logging.sample(noise[0])], 1))
        yield from self.scales.measure((q[..., 0] - q[..., 1]).T / 2**0.5, torch.ones_like(batch.reward))
        dials = torch.special.ndtr(noise[1:3, :, 0].T)
        caution, temperature = _MOST_CAUTION * dials[:, 0], _MOST_TEMPERATURE * dials[:, 1] ** 3
        policy = self.act(seen, logging, dials)
        action = policy.sample(noise[3])
        # The log of 1 / sqrt(probability), against that of the likeliest action; per dimension.
        rarity = ((action - logging.mean) / logging.std).square().mean(1) / 4
        error = self.scales.error * rarity.clamp(max=4).exp() * (1 + (rarity - 4).relu())
        bound = self.critics.at(seen, action).mean(0) - caution * error
        divergence = policy.log_prob(action) - logging.log_prob(action)
        return (temperature * divergence - bound / self.scales.spread).mean()

    def act(self, seen: Observation, logging: Gaussian, dials: Tensor) -> Gaussian:
        """It starts as the logging policy, and moves in units of that one's spread."""
        shift, narrowing = self.actor(torch.cat([seen.state, 4 * dials - 2], 1)).chunk(2, 1)
        mean = (logging.mean.clamp(-0.99, 0.99).atanh() + 3 * logging.std.clamp(max=1) * shift).tanh()
        return Gaussian(mean, logging.std * 2 * narrowing.clamp(min=-5).sigmoid())

    def served(self, seen: Observation, caution: float, temperature: float) -> Tensor:
        one = torch.ones_like(seen.state[:, :1])
        dials = torch.cat([one * caution / _MOST_CAUTION, one * (temperature / _MOST_TEMPERATURE) ** (1 / 3)], 1)
        return torch.stack(self.act(seen, Gaussian.of(self.logging(seen)), dials)[:2], 1)

    def policy(self, seen: Observation) -> Tensor:
        return self.served(seen, self.settings.caution, self.settings.temperature)
