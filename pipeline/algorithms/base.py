"""What an algorithm declares, so that the one learner can train it. docs/algorithms.md has a worked example."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.core.policies import choose
from pipeline.core.returns import Correction
from pipeline.core.trajectory import Trajectory
from pipeline.errors import require
from pipeline.schema import ActionKind, Batch, Observation, Problem

CHOICES: tuple[ActionKind, ...] = ("discrete", "parametric")
CONTINUOUS: tuple[ActionKind, ...] = ("continuous",)

# A loss, or a dict that holds it under "loss" beside other numbers to log.
Loss = Tensor | dict[str, Tensor]
# A loss that needs totals over all workers yields them as a tensor, which is then averaged in place.
SharedLoss = Generator[Tensor, None, Loss]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every candidate may set."""

    # Training never reads these, so candidates that differ in no others share one learner.
    serving_only: ClassVar[tuple[str, ...]] = ("exploration", "bandwidth")

    hidden: tuple[int, ...] = (256, 256)
    learning_rate: float = 1e-3  # At the first step. It falls to 0 along a cosine.
    weight_decay: float = 0.0
    exploration: float = 0.05  # Share of the served policy that is uniform over the allowed actions.
    bandwidth: float = 0.1  # Continuous: the least served standard deviation, with bounds at -1 and 1.

    def __post_init__(self) -> None:
        require(all(width > 0 for width in self.hidden), "hidden must list positive widths")
        self.require_positive("learning_rate", "bandwidth")
        self.require_between(0, torch.inf, "weight_decay")
        self.require_between(0, 1, "exploration")

    def require_positive(self, *names: str) -> None:
        for name in names:
            require(getattr(self, name) > 0, f"{name} must be positive")

    def require_between(self, low: float, high: float, *names: str) -> None:
        for name in names:
            require(low <= getattr(self, name) <= high, f"{name} must be in [{low}, {high}]")

    @property
    def needs_propensities(self) -> bool:
        return False

    @property
    def stops_at_truncation(self) -> bool:
        """It learns the return within the recorded steps, as if nothing followed them."""
        return False


@dataclass(frozen=True, kw_only=True)
class ValueSettings(Settings):
    """Of the algorithms that learn values by temporal differences."""

    n_step: int = 1
    target_rate: float = 0.05  # Share of the gap to its network that a target closes each step.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("n_step", "target_rate")
        self.require_between(0, 1, "target_rate")


@dataclass(frozen=True, kw_only=True)
class GradientSettings(Settings):
    """Of the policy gradients, which assume that the policy itself made the episodes unless corrected."""

    serving_only = ("exploration",)

    exploration: float = 0.0  # The policy is random already.
    bandwidth: float = 0.25  # Also in training: a narrower policy would rest on a few lucky rows.
    correction: Correction = "product"
    max_ratio: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(1, torch.inf, "max_ratio")

    @property
    def needs_propensities(self) -> bool:
        return self.correction != "none"


class Frames(NamedTuple):
    """A batch of episodes or of windows. Its discounts hold gamma, and boundary frames pad its rows."""

    trajectory: Trajectory
    noise: Tensor  # Standard normal: [B, T, noise_width] for episodes, [B, noise_width] for windows.


def always(step: int) -> bool:
    return True


class Phase(NamedTuple):
    """An optimiser step. So that it can be captured, `loss` keeps shapes fixed and never reads a value."""

    name: str
    loss: Callable[[Any], Loss | SharedLoss]
    trains: nn.Module
    when: Callable[[int], bool] = always  # Of the global step.
    pace: float = 1.0  # Multiplies the learning rate.
    split: Callable[[Any], Iterable[Any]] | None = None  # Cuts a batch into pieces that each get a step.


class Target(NamedTuple):
    """`network` closes this share of its gap to `follows`: after the named phase, or else after the last."""

    network: nn.Module
    follows: nn.Module
    rate: float
    when: Callable[[int], bool] = always
    after: str | None = None


class Algorithm(nn.Module):
    Settings: ClassVar[type[Settings]] = Settings
    kinds: ClassVar[tuple[ActionKind, ...]] = (*CHOICES, *CONTINUOUS)
    # What its losses are given: a `Batch` of transitions, or `Frames`.
    batches: ClassVar[Literal["transitions", "windows", "episodes", "finished episodes"]] = "transitions"
    needs_pictures: ClassVar[bool] = False
    # A batch is this many equal stretches of rows, and a given row always comes in the same one.
    folds: ClassVar[int] = 1

    phases: tuple[Phase, ...]
    targets: tuple[Target, ...] = ()
    noise_width: int = 0  # Standard normal draws that come with each row of a batch.
    window: int = 0  # Frames in a window.

    def __init__(self, settings: Any, problem: Problem) -> None:
        super().__init__()
        self.settings, self.problem = settings, problem

    @property
    def is_built_in(self) -> bool:
        """Whether it runs only this package's code, which is tested to follow the rules of `Phase`."""
        return type(self).__module__.startswith("pipeline.")

    def look_at(self, batch: Any) -> None:
        """Set buffers from one large batch, before the first step. All workers get the first one's."""

    def note(self, seen: Observation) -> Tensor | None:
        """What training never changes about a row. The learner keeps it, and a `Batch` carries it."""
        return None

    def draws(self, batch: Batch | Frames) -> Tensor:
        """A batch's noise as [draws, B, C], for continuous actions."""
        return batch.noise.unflatten(1, (-1, self.problem.action_width)).transpose(0, 1)

    def policy(self, seen: Observation) -> Tensor:
        """Probabilities [B, A], or a Gaussian's mean and standard deviation [B, 2, C]. No exploration."""
        raise NotImplementedError

    def policy_for_each(self, seen: Observation, servings: Sequence[Any]) -> list[Tensor]:
        """`policy` under each of these settings, which differ only in `serving_only`. Override it to share work."""
        own, found = self.settings, []
        for self.settings in servings:
            found.append(self.policy(seen))
        self.settings = own
        return found

    def predicted_outcomes(self, seen: Observation) -> Tensor | None:
        """[B, 1 + M, A] one-step reward and metrics, in the logs' units, to export beside the policy."""
        return None


def exactly(action: Tensor) -> Tensor:
    """A deterministic continuous policy. It is served with a spread of `Settings.bandwidth`."""
    return torch.stack([action, torch.zeros_like(action)], 1)


def likeliest(policy: Tensor, seen: Observation) -> Tensor:
    return exactly(policy[:, 0]) if policy.dim() == 3 else choose(policy, seen.allowed)
