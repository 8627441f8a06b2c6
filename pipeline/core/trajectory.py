"""Trajectories: [B, T] frames, and the transitions and returns in them. The conventions are TF-Agents'.

Frame t holds the reward and the discount that followed its action. The discount is 0 at termination and
does not hold gamma. A frame is *last* if its `next_step_type` is LAST, and a *boundary* if its own
`step_type` is: a boundary holds an episode's final state, and a dummy action and reward.
"""

import dataclasses
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Nested = TypeVar("Nested")


class StepType(IntEnum):
    FIRST = 0
    MID = 1
    LAST = 2


class Trajectory(NamedTuple):
    step_type: Tensor
    observation: Any  # This, `action` and `policy_info` may be nested.
    action: Any
    policy_info: Any  # In the learner's batches: the logging policy's propensity.
    next_step_type: Tensor
    reward: Tensor
    discount: Tensor

    @property
    def is_last(self) -> Tensor:
        return self.next_step_type == StepType.LAST

    @property
    def is_boundary(self) -> Tensor:
        return self.step_type == StepType.LAST


class TimeStep(NamedTuple):
    step_type: Tensor
    reward: Tensor
    discount: Tensor
    observation: Any


class ActionStep(NamedTuple):
    action: Any
    policy_info: Any


class Transition(NamedTuple):
    """One that starts on a boundary joins two episodes, and every loss must mask it."""

    time_step: TimeStep
    action_step: ActionStep
    next_time_step: TimeStep


def map_leaves(function: Callable[[Tensor], Tensor], value: Nested) -> Nested:
    """Through dicts, tuples, lists and dataclasses. Anything else that is not a tensor passes through."""
    node: Any = value
    if isinstance(node, Tensor):
        node = function(node)
    elif isinstance(node, Mapping):
        node = {key: map_leaves(function, item) for key, item in node.items()}
    elif isinstance(node, tuple | list):
        node = getattr(node, "_make", type(node))(map_leaves(function, item) for item in node)
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        node = dataclasses.replace(
            node, **{f.name: map_leaves(function, getattr(node, f.name)) for f in dataclasses.fields(node)}
        )
    result: Nested = node
    return result


def slice_to(value: Nested, axis: int, end: int) -> Nested:
    """`value[:end]` along `axis`, for dense, sparse (COO) and nested values."""
    return map_leaves(lambda leaf: _sliced(leaf, axis, slice(None, end)), value)


def slice_from(value: Nested, axis: int, start: int) -> Nested:
    """`value[start:]` along `axis`, for dense, sparse (COO) and nested values."""
    return map_leaves(lambda leaf: _sliced(leaf, axis, slice(start, None)), value)


def _sliced(leaf: Tensor, axis: int, span: slice) -> Tensor:
    if not leaf.numel() and leaf.dim() <= axis:
        return leaf
    start, end, _ = span.indices(leaf.shape[axis])
    return (
        leaf.narrow_copy(axis % leaf.dim(), start, end - start)
        if leaf.is_sparse
        else leaf.narrow(axis, start, end - start)
    )


def to_transition(trajectory: Trajectory, next_trajectory: Trajectory | None = None) -> Transition:
    """Pair each frame with the one after it: in `trajectory` itself, or at its place in `next_trajectory`."""
    ranks = (2,) if next_trajectory is None else (1, 2)
    if trajectory.discount.dim() not in ranks:
        raise ValueError(f"discount must have a rank in {ranks}, but has shape {tuple(trajectory.discount.shape)}")
    if next_trajectory is None:
        trajectory, next_trajectory = slice_to(trajectory, 1, -1), slice_from(trajectory, 1, 1)
    unknown = torch.zeros_like(trajectory.reward)
    return Transition(
        TimeStep(trajectory.step_type, unknown, unknown, trajectory.observation),
        ActionStep(trajectory.action, trajectory.policy_info),
        TimeStep(trajectory.next_step_type, trajectory.reward, trajectory.discount, next_trajectory.observation),
    )


def to_n_step_transition(trajectory: Trajectory, gamma: float) -> Transition:
    """[B, N + 1] frames to one transition of N steps, or of fewer if its episode ends sooner.

    Its discount holds one gamma too few, as `to_transition`'s does: the caller multiplies by gamma.
    """
    if trajectory.discount.dim() != 2 or trajectory.discount.shape[1] < 2:
        raise ValueError(f"discount must have shape [B, T >= 2], but has {tuple(trajectory.discount.shape)}")
    steps = slice_to(trajectory, 1, -1)
    inside = steps.is_last.cumsum(1) == steps.is_last.long()  # No last frame comes before it.
    length, rows = inside.sum(1), torch.arange(len(inside), device=inside.device)
    reward = discounted_return(steps.reward * inside, gamma * steps.discount, every_step=False)
    discount = gamma ** (length - 1) * torch.where(inside, steps.discount, 1.0).prod(1)
    first, unknown = map_leaves(lambda leaf: leaf[:, 0], trajectory), torch.full_like(reward, torch.nan)
    reached = map_leaves(lambda leaf: leaf[rows, length], trajectory.observation)
    return Transition(
        TimeStep(first.step_type, unknown, unknown, first.observation),
        ActionStep(first.action, first.policy_info),
        TimeStep(trajectory.step_type[rows, length], reward, discount, reached),
    )


@torch.no_grad()
def discounted_return(
    rewards: Tensor,  # [B, T], or [T, B] if `time_major`
    discounts: Tensor,  # With gamma. A zero restarts the sum.
    final_value: Tensor | float = 0.0,  # [B]
    *,
    time_major: bool = False,
    every_step: bool = True,
) -> Tensor:
    """`G_t = r_t + discounts_t * G_{t+1}`, in about log2(T) operations: each doubles the steps summed."""
    total, reach = (x.movedim(0 if time_major else -1, 0).clone() for x in (rewards, discounts))
    total[-1] += reach[-1] * final_value
    span = 1
    while span < len(total):
        total[:-span] += reach[:-span] * total[span:]
        reach[:-span] = reach[:-span] * reach[span:]
        span *= 2
    return total.movedim(0, 0 if time_major else -1) if every_step else total[0]
