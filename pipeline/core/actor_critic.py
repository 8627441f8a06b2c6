"""The parts that SAC (arXiv:1812.05905), TD3 (arXiv:1802.09477) and their offline forms share."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.core.networks import ActionValues, bounded_log_std, mlp
from pipeline.schema import Batch, Observation, Problem


class TwinCritics(nn.Module):
    """`ActionValues`' methods, with the two critics as the first axis."""

    def __init__(self, problem: Problem, hidden: Sequence[int]) -> None:
        super().__init__()
        self.first, self.second = (ActionValues(problem, hidden, problem.level[:1]) for _ in range(2))

    def at(self, seen: Observation, action: Tensor) -> Tensor:  # [2, B]
        return torch.stack([critic.at(seen, action).squeeze(1) for critic in (self.first, self.second)])

    def of(self, state: Tensor, actions: Tensor) -> Tensor:  # [2, B, K]
        return torch.stack([critic.of(state, actions).squeeze(1) for critic in (self.first, self.second)])


class SquashedActor(nn.Module):
    """A Gaussian, passed through tanh."""

    def __init__(self, problem: Problem, hidden: Sequence[int]) -> None:
        super().__init__()
        self.net = mlp(problem.state_width, hidden, 2 * problem.action_width)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, which alone is bounded."""
        mean, spread = self.net(state).chunk(2, -1)
        return mean, bounded_log_std(spread)

    def sample(self, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Reparameterised actions [..., B, C] and their log densities [..., B], for standard normal `noise`."""
        mean, log_std = self(state)
        x = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - x - F.softplus(-2 * x))
        return x.tanh(), (-noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope).sum(-1)

    def served(self, state: Tensor) -> Tensor:
        """[B, 2, C] The nearest Gaussian over actions: tanh's value and slope at the mean."""
        mean, log_std = self(state)
        return torch.stack([mean.tanh(), log_std.exp() * (1 - mean.tanh().square())], 1)


def deterministic_actor(problem: Problem, hidden: Sequence[int]) -> nn.Module:
    return mlp(problem.state_width, hidden, problem.action_width).append(nn.Tanh())


class Temperature(nn.Module):
    def __init__(self, initial: float, target_entropy: float) -> None:
        super().__init__()
        self.log_alpha, self.target_entropy = nn.Parameter(torch.tensor(math.log(initial))), target_entropy

    @property
    def alpha(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def loss(self, log_prob: Tensor) -> Tensor:
        return (self.log_alpha * (-log_prob - self.target_entropy).detach()).mean()


class SoftImprovement:
    """SAC's losses for the actor and then for the temperature, which reuses the actor's draw."""

    def __init__(self, actor: SquashedActor, critics: TwinCritics, temperature: Temperature) -> None:
        self.actor, self.critics, self.temperature = actor, critics, temperature

    def actor_loss(self, batch: Batch) -> Tensor:
        """It takes the batch's second draw of noise."""
        action, log_prob = self.actor.sample(batch.now.state, batch.noise.split(batch.action.shape[1], 1)[1])
        self._log_prob = log_prob.detach()
        return soft_actor_loss(self.critics.at(batch.now, action), log_prob, self.temperature.alpha)

    def alpha_loss(self, batch: Batch) -> Tensor:
        return self.temperature.loss(self._log_prob)


def twin_target(reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """`next_q` is [critics, B]."""
    return reward + discount * next_q.amin(0)


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor) -> Tensor:
    return twin_target(reward, discount, next_q - alpha * next_log_prob)


def soft_actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    return (alpha * log_prob - q.amin(0)).mean()


def sampled_cql_penalty(
    critics: TwinCritics,
    actor: SquashedActor,
    state: Tensor,
    next_state: Tensor,
    logged_q: Tensor,
    noise: Tensor,
    unit: float,
) -> Tensor:
    """CQL's penalty for continuous actions, by importance sampling. `noise` is [3 * draws, B, C]."""
    noise = noise.unflatten(0, (3, -1))
    with torch.no_grad():
        anywhere = (
            2 * torch.special.ndtr(noise[0]) - 1,
            torch.full_like(noise[0, ..., 0], -noise.shape[-1] * math.log(2)),
        )
        draws = anywhere, actor.sample(state, noise[1]), actor.sample(next_state, noise[2])
        actions, log_density = (torch.cat(part).transpose(0, 1) for part in zip(*draws, strict=True))
    soft_maximum = (critics.of(state, actions) / unit - log_density).logsumexp(-1) - math.log(actions.shape[1])
    return (soft_maximum - logged_q / unit).mean(-1).sum()


def smoothed(action: Tensor, noise: Tensor, std: float, clip: float) -> Tensor:
    """TD3's target policy smoothing."""
    return (action + (std * noise).clamp(-clip, clip)).clamp(-1, 1)


def cloning_actor_loss(q: Tensor, action: Tensor, logged_action: Tensor, weight: float) -> Tensor:
    """TD3+BC (arXiv:2106.06860)."""
    return -weight / q.detach().abs().mean().clamp(min=1e-6) * q.mean() + F.mse_loss(action, logged_action)
