"""Returns and policy-gradient weights for episodes [B, T], corrected for the policy that logged them."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pipeline.core.targets import capped_exp
from pipeline.core.trajectory import discounted_return

Transform = Literal["beta", "sum", "discount", "normalize", "baseline", "nstep"]
Correction = Literal["product", "step", "none"]


class Ratios(NamedTuple):
    """Importance ratios [B, T], with no gradient. All are 1 on the policy's own episodes."""

    within: Tensor  # What each step contributes to the returns of the steps before it.
    reaching: Tensor  # The weight of each step's own term.
    capped: Tensor  # bool


@torch.no_grad()
def importance_ratios(log_ratio: Tensor, correction: Correction, cap: float) -> Ratios:
    """For rows of one episode each, with `log_ratio` 0 on padding.

    `product` is unbiased until it meets the cap, which applies to the product from the episode's start and
    so bounds every reward's weight. `step` uses each step's own ratio and the logged return, which varies
    far less, and improves on the logging policy without following the policy's own gradient.
    """
    ones, limit = torch.ones_like(log_ratio), math.log(cap)
    if correction == "none":
        return Ratios(ones, ones, ones == 0)
    if correction == "step":
        return Ratios(ones, log_ratio.clamp(max=limit).exp(), log_ratio > limit)
    total = log_ratio.cumsum(1)
    # The floor bounds the product over any later stretch. A step's own weight must be free to vanish, or
    # actions far from the policy would keep pulling on it with their huge gradients.
    within = total.clamp(-2 * limit, limit).diff(prepend=torch.zeros_like(total[:, :1]))
    return Ratios(within.exp(), total.clamp(max=limit).exp(), total > limit)


def weight_diagnostics(ratios: Ratios, valid: Tensor) -> dict[str, Tensor]:
    weights, count = ratios.reaching * valid, valid.sum()
    effective = weights.sum().square() / weights.square().sum().clamp(min=1e-30)
    return {"effective_share": effective / count, "capped_share": (ratios.capped & valid).sum() / count}


class Steps(NamedTuple):
    """One episode a row. Padding has a reward and a discount of 0."""

    reward: Tensor
    discount: Tensor  # With gamma; 0 where the episode terminates.
    last: Tensor  # bool
    next_value: Tensor  # Of the state that each step reaches. 0 without a critic.
    ratio: Tensor  # `Ratios.within`

    def full_return(self) -> Tensor:
        """Per decision. A truncated episode ends on the value of its final state."""
        tail = self.discount * self.last * self.next_value
        return discounted_return(self.reward + tail, self.discount * ~self.last * self.ratio.roll(-1, 1))

    def n_step_return(self, n: int) -> Tensor:
        ahead = self.next_value
        for _ in range(min(n, self.reward.shape[1])):
            total = self.reward + self.discount * ahead
            ahead = torch.where(self.last, self.next_value, (self.ratio * total).roll(-1, 1))
        return total


def step_weights(
    kind: Transform, steps: Steps, reaching: Tensor, value: Tensor, *, n: int, beta: float, cap: float
) -> Tensor:
    """Every transform but `normalize`, which is `discount` standardised over the whole batch."""
    match kind:
        case "beta":  # Weighted cloning, which needs no correction.
            return capped_exp(steps.reward / beta, cap)
        case "sum":  # Every step bears the ratios of the steps after it too.
            later = steps.ratio.log().flip(1).cumsum(1).flip(1) - steps.ratio.log()
            return reaching * later.exp() * steps.reward.sum(1, keepdim=True)
        case "baseline":
            return reaching * (steps.full_return() - value)
        case "nstep":
            return reaching * steps.n_step_return(n)
    return reaching * steps.full_return()


def moments(values: Tensor, weight: Tensor) -> Tensor:
    """[3] The weighted count, sum and sum of squares. Workers can average these."""
    values = values.double()
    return torch.stack([weight.sum().double() + 1e-30, (weight * values).sum(), (weight * values.square()).sum()])


def mean_and_std(moments: Tensor) -> tuple[Tensor, Tensor]:
    mean = moments[1] / moments[0]
    return mean.float(), (moments[2] / moments[0] - mean.square()).clamp(min=0).sqrt().float()
