"""Temporal-difference targets and errors."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from pipeline.core.networks import pick
from pipeline.core.policies import best_allowed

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
