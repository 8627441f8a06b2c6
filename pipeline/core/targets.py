"""Temporal-difference targets and errors."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core.networks import pick
from pipeline.core.policies import best_allowed, masked_log_softmax

ErrorKind = Literal["squared", "huber"]


def greedy_value(
    chooser: Tensor,  # [B, A]
    valuer: Tensor,  # [B, A]
    allowed: Tensor,  # [B, A] bool, may be all False on terminal rows only
) -> Tensor:  # [B]
    """Max-Q when both are the target network; double Q (arXiv:1509.06461) when the online one chooses."""
    # Mask the choice, not the value: on a terminal row, 0 * -inf would be NaN.
    return pick(valuer, best_allowed(chooser, allowed))


def td_loss(value: Tensor, target: Tensor, kind: ErrorKind = "squared") -> Tensor:
    return F.huber_loss(value, target) if kind == "huber" else F.mse_loss(value, target)


def supported(log_probability: Tensor, allowed: Tensor, min_ratio: float) -> Tensor:  # [B, A] bool
    """Allowed actions at least `min_ratio` as likely as the likeliest allowed one, so never none."""
    likeliest = torch.where(allowed, log_probability, -torch.inf).amax(-1, keepdim=True)
    return allowed & ((log_probability - likeliest).exp() >= min_ratio)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    return (torch.where(error >= 0, expectile, 1 - expectile) * error.square()).mean()


def capped_exp(exponent: Tensor, cap: float) -> Tensor:
    return exponent.clamp(max=math.log(cap)).exp()


def twin_loss(values: Tensor, target: Tensor) -> Tensor:
    """Squared errors of [critics, B] values: a mean over rows, summed over critics."""
    return (values - target).square().mean(-1).sum()


def cql_penalty(values: Tensor, allowed: Tensor, action: Tensor) -> Tensor:
    """How far the [B, A] values of all allowed actions stand above the logged one's (arXiv:2006.04779)."""
    return -pick(masked_log_softmax(values, allowed), action).mean()


def weighted_cloning_loss(weight: Tensor, log_prob: Tensor) -> Tensor:
    return -(weight.detach() * log_prob).mean()
