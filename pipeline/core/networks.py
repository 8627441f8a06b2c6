"""Small networks that hide the difference between the kinds of action."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from pipeline.core.linear import Hidden, Linear
from pipeline.core.policies import Gaussian, masked_log_softmax
from pipeline.schema import Observation, Problem

Network = TypeVar("Network", bound=nn.Module)
_LEARNED_FEATURES = 16


class MLP(nn.Sequential):
    """What `mlp` makes. A warm start finds the layers that take the inputs by this type."""


def mlp(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    """Its outputs start at zero, so that an action that is never logged has no accidental advantage."""
    widths, layers = [inputs, *hidden], MLP()
    for before, after in pairwise(widths):
        layers.extend([Hidden(before, after), nn.LayerNorm(after), nn.ReLU(inplace=True)])
    head = Linear(widths[-1], outputs)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return layers.append(head)


def bounded_log_std(output: Tensor) -> Tensor:
    """In (-5, 2), and a standard deviation of about 0.5 at first."""
    return 3.5 * (output + 0.25).tanh() - 1.5


def frozen_copy(network: Network) -> Network:
    return deepcopy(network).requires_grad_(False)


def pick(values: Tensor, action: Tensor) -> Tensor:
    """[B, ..., A] values at each row's action index, as [B, ...]."""
    index = action.view(-1, *[1] * (values.dim() - 1)).expand(*values.shape[:-1], 1)
    return values.gather(-1, index).squeeze(-1)


class ItemEmbeddings(nn.Module):
    """An item's features, and beside them what a network makes of them."""

    features: Tensor

    def __init__(self, features: Sequence[Sequence[float]], hidden: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("features", torch.tensor(features), persistent=False)
        self.net = mlp(len(features[0]), hidden, _LEARNED_FEATURES)
        nn.init.normal_(self.net[-1].get_parameter("weight"), std=0.02)
        self.width = len(features[0]) + _LEARNED_FEATURES

    def forward(self) -> Tensor:  # [A, width]
        return torch.cat([self.features, self.net(self.features)], 1)


class ActionValues(nn.Module):
    """One number per action for each entry of `start`, which is where that output begins.

    Discrete actions have an output each, on top of one that they share. Items are scored by how an embedding of
    their features matches the state's. Candidates and continuous actions are inputs, beside the state.
    """

    def __init__(self, problem: Problem, hidden: Sequence[int], start: Sequence[float] = (0.0,)) -> None:
        super().__init__()
        self.kind, self.outputs = problem.kind, len(start)
        self.items = ItemEmbeddings(problem.items, hidden[:1]) if problem.items else None
        self.output_per_action = problem.kind == "discrete" and not problem.items
        each = 1 + (self.items.width if self.items else problem.choices) if problem.kind == "discrete" else 1
        self.net = mlp(problem.state_width + problem.action_width, hidden, self.outputs * each)
        self.net[-1].get_parameter("bias").data[::each] = torch.tensor(start)

    def forward(self, seen: Observation) -> Tensor:  # [B, outputs, A]
        if self.kind != "discrete":
            return self.of(seen.state, seen.candidates)
        values: Tensor = self.net(seen.state).unflatten(1, (self.outputs, -1))
        shared, own = values.split([1, values.shape[-1] - 1], -1)
        return shared + (own @ self.items().T if self.items else own)

    def of(self, state: Tensor, actions: Tensor) -> Tensor:  # [B, D] and [B, K, G] to [B, outputs, K]
        paired = torch.cat([state.unsqueeze(1).expand(-1, actions.shape[1], -1), actions], -1)
        values: Tensor = self.net(paired)
        return values.transpose(1, 2)

    def at(self, seen: Observation, action: Tensor) -> Tensor:  # [B, outputs]
        if self.kind == "discrete":
            return pick(self(seen), action)
        if self.kind == "parametric":
            action = pick(seen.candidates.transpose(1, 2), action)
        values: Tensor = self.net(torch.cat([seen.state, action], -1))
        return values

    def expected(self, seen: Observation, policy: Tensor, noise: Tensor) -> Tensor:  # [B]
        """The first output under a policy: exactly, or over a continuous action drawn for each C columns of `noise`."""
        if self.kind != "continuous":
            return (self.forward(seen)[:, 0] * policy).sum(-1)
        actions = Gaussian.of(policy.unsqueeze(1)).sample(noise.unflatten(1, (-1, policy.shape[-1])))
        return self.of(seen.state, actions)[:, 0].mean(-1)


class StateValue(nn.Module):
    def __init__(self, problem: Problem, hidden: Sequence[int]) -> None:
        super().__init__()
        self.net, self.level = mlp(problem.state_width, hidden, 1), problem.level[0]

    def forward(self, seen: Observation) -> Tensor:  # [B]
        value: Tensor = self.net(seen.state).squeeze(-1)
        return self.level + value


class Actor(nn.Module):
    """A stochastic policy: a softmax over the allowed actions, or a Gaussian cut to the bounds."""

    def __init__(self, problem: Problem, hidden: Sequence[int], least_std: float = 0.0) -> None:
        super().__init__()
        self.kind, self.continuous, self.least_std = problem.kind, problem.kind == "continuous", least_std
        outputs = 2 * problem.action_width if self.continuous else problem.choices
        self.described = self.kind == "parametric" or bool(problem.items)
        self.output_per_action = not (self.continuous or self.described)
        self.net: nn.Module = (
            ActionValues(problem, hidden) if self.described else mlp(problem.state_width, hidden, outputs)
        )

    def forward(self, seen: Observation) -> Tensor:
        """Probabilities [B, A], or a Gaussian's mean and standard deviation [B, 2, C]."""
        if not self.continuous:
            return self.log_probabilities(seen).exp()
        mean, spread = self.net(seen.state).chunk(2, -1)
        return torch.stack([mean.tanh(), self.least_std + bounded_log_std(spread).exp()], 1)

    def log_prob(self, seen: Observation, action: Tensor) -> Tensor:  # [B]
        if self.continuous:
            return Gaussian.of(self(seen)).log_prob(action)
        return pick(self.log_probabilities(seen), action)

    def log_prob_and_entropy(self, seen: Observation, action: Tensor) -> tuple[Tensor, Tensor]:  # [B] each
        if self.continuous:
            gaussian = Gaussian.of(self(seen))
            return gaussian.log_prob(action), gaussian.entropy()
        every = self.log_probabilities(seen)
        return pick(every, action), -(every.exp() * every.clamp(min=-100)).sum(-1)

    def log_probabilities(self, seen: Observation) -> Tensor:
        logits = self.net(seen).squeeze(1) if self.described else self.net(seen.state)
        return masked_log_softmax(logits, seen.allowed)
