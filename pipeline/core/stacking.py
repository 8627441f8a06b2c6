"""Blending models of Q by how well each, fitted on one half of the rows, predicts the other half."""

from collections.abc import Generator

import torch
from torch import Tensor, nn

from pipeline.schema import Observation, Problem

_RARITY = -4.0  # At first, the log of the probability at which an action's advantage is halved.


def halves(seen: Observation) -> list[Observation]:
    return [Observation(*columns) for columns in zip(*(column.chunk(2) for column in seen), strict=True)]


def of_own_half(values: Tensor) -> Tensor:
    """From [B, ..., 2] by half, each row's value under the models that are fitted on it."""
    first, second = values.chunk(2)
    return torch.cat([first[..., 0], second[..., 1]])


def of_other_half(values: Tensor) -> Tensor:
    return of_own_half(values.flip(-1))


class Stack(nn.Module):
    """State values are averaged. Advantages are shrunk, the more so the rarer the action."""

    def __init__(self, models: int) -> None:
        super().__init__()
        self.share, self.trust, self.rarity = (
            nn.Parameter(torch.full((models, 1, 1), x)) for x in (0.0, -1.0, _RARITY)
        )

    @property
    def credulity(self) -> Tensor:
        """To be penalised, so that trust takes evidence: above all, trust in what is said of rare actions."""
        return (self.trust.sigmoid() * (1 + (_RARITY - self.rarity).relu())).sum()

    def forward(self, q: Tensor, logging: Tensor) -> tuple[Tensor, Tensor]:
        """From [B, models, H, A] values and [B, 1, H, A] probabilities, to [B, H, 1] and [B, H, A]."""
        value = (q * logging).sum(-1, keepdim=True)
        trust = self.trust.sigmoid() * logging / (logging + self.rarity.exp())
        return (self.share.softmax(0) * value).sum(1), (trust * (q - value)).sum(1)


class Scales(nn.Module):
    """Running measures of the logged actions' advantages."""

    moments: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        # Where the logs never vary, the halves agree on knowing nothing. No fit is more precise than about this.
        self.least_error = 2 * problem.step_scale / problem.transitions**0.5
        self.register_buffer("moments", torch.full((2,), 1e-4))

    @property
    def error(self) -> Tensor:
        """The standard error for an action that is always taken. It grows as 1 / sqrt(probability)."""
        return self.moments[0].sqrt().clamp(min=self.least_error)

    @property
    def spread(self) -> Tensor:
        return self.moments[1].sqrt().clamp(min=1e-6)

    def measure(self, advantage: Tensor, probability: Tensor) -> Generator[Tensor, None, None]:
        """`advantage` is [B, 2], by half. The halves' errors are independent, so their gap shows its size."""
        if torch.is_grad_enabled():  # Else these are held-out rows, shown for a curve.
            advantage = advantage.detach()
            moments = torch.stack([(advantage.var(1) / 2 * probability).mean(), advantage.mean(1).square().mean()])
            yield moments
            self.moments.lerp_(moments, 0.1)
