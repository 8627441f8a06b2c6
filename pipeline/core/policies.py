"""Distributions over actions.

A policy's output is one tensor: probabilities [B, A], or a `Gaussian`'s parameters [B, 2, C], or
[B, 4, C] with its bounds.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_NEVER = -1e30  # Finite, so that a terminal row that allows nothing gives no NaN.


def masked_log_softmax(logits: Tensor, allowed: Tensor) -> Tensor:  # [B, A]
    return torch.where(allowed, logits, _NEVER).log_softmax(-1)


def masked_softmax(logits: Tensor, allowed: Tensor) -> Tensor:  # [B, A]
    return torch.where(allowed, logits, _NEVER).softmax(-1)


def best_allowed(values: Tensor, allowed: Tensor) -> Tensor:  # [B]; ties go to the lowest index
    return torch.where(allowed, values, -torch.inf).argmax(-1)


def choose(values: Tensor, allowed: Tensor, temperature: float = 0.0) -> Tensor:  # [B, A] probabilities
    """Greedy over the allowed actions, or a softmax of `values / temperature`."""
    if temperature:
        return masked_softmax(values / temperature, allowed)
    positions = torch.arange(values.shape[-1], device=values.device)
    return (positions == best_allowed(values, allowed).unsqueeze(-1)).float()


def uniform(allowed: Tensor) -> Tensor:  # [B, A] probabilities
    return allowed.float() / allowed.float().sum(-1, keepdim=True).clamp(min=1)


class Gaussian(NamedTuple):
    """Independent normals [..., C], each cut to its bounds and renormalised (arXiv:1802.06037)."""

    mean: Tensor
    std: Tensor
    low: Tensor = torch.tensor(-1.0)
    high: Tensor = torch.tensor(1.0)

    @classmethod
    def of(cls, parameters: Tensor) -> "Gaussian":
        return cls(*parameters.unbind(-2))

    def log_prob(self, action: Tensor) -> Tensor:  # [...]
        below, above = self._edges()
        z = (action - self.mean) / self.std
        within = -z * z / 2 - (math.sqrt(math.pi / 2) * self.std * (above - below)).log()
        return torch.where((action >= self.low) & (action <= self.high), within, -torch.inf).sum(-1)

    def entropy(self) -> Tensor:  # [...]
        below, above = self._edges()
        mass, low, high = ((above - below) / 2, (self.low - self.mean) / self.std, (self.high - self.mean) / self.std)
        cut = (low * (-low * low / 2).exp() - high * (-high * high / 2).exp()) / math.sqrt(2 * math.pi)
        return ((math.sqrt(2 * math.pi * math.e) * self.std * mass).log() + cut / (2 * mass)).sum(-1)

    def sample(self, noise: Tensor) -> Tensor:
        """The draw at the same quantile as the standard normal `noise`."""
        below, above = self._edges()
        level = (below + torch.special.ndtr(noise) * (above - below)).clamp(-1 + 1e-6, 1 - 1e-6)
        return (self.mean + self.std * math.sqrt(2) * level.erfinv()).maximum(self.low).minimum(self.high)

    def _edges(self) -> tuple[Tensor, Tensor]:
        width = math.sqrt(2) * self.std
        return ((self.low - self.mean) / width).erf(), ((self.high - self.mean) / width).erf()


def log_probability(policy: Tensor, action: Tensor) -> Tensor:  # [B]
    """Of the given actions, under either form of a policy's output."""
    if policy.dim() == 3:
        return Gaussian.of(policy).log_prob(action)
    return policy.gather(1, action.unsqueeze(1)).squeeze(1).log()
