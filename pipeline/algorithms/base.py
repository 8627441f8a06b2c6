"""What an algorithm declares, so that the one learner can train it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from pipeline.errors import require
from pipeline.schema import ActionKind, Batch, Observation

CHOICES: tuple[ActionKind, ...] = ("discrete", "parametric")
ANY_ACTION: tuple[ActionKind, ...] = (*CHOICES, "continuous")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every candidate may set."""

    hidden: tuple[int, ...] = (256, 256)
    learning_rate: float = 1e-3  # At the first step. It falls to 0 along a cosine.
    weight_decay: float = 0.0
    exploration: float = 0.05  # Share of the served policy that is uniform over the allowed actions.
    bandwidth: float = 0.1  # Continuous: the least served standard deviation, with bounds at -1 and 1.
    n_step: int = 1

    def __post_init__(self) -> None:
        require(all(width > 0 for width in self.hidden), "hidden must list positive widths")
        require(self.learning_rate > 0, "learning_rate must be positive")
        require(self.weight_decay >= 0, "weight_decay must not be negative")
        require(0 <= self.exploration <= 1, "exploration must be in [0, 1]")
        require(self.bandwidth > 0, "bandwidth must be positive")
        require(self.n_step >= 1, "n_step must be at least 1")


class Phase(NamedTuple):
    """One optimiser step. So that it can be captured, `loss` keeps shapes fixed and never reads a value."""

    name: str
    loss: Callable[[Batch], Tensor]
    trains: nn.Module


class Target(NamedTuple):
    """After each step, `network` closes this share of its gap to `follows`."""

    network: nn.Module
    follows: nn.Module
    rate: float


class Algorithm(nn.Module):
    """Subclasses are built as `cls(settings, problem)`."""

    Settings: ClassVar[type[Settings]] = Settings
    kinds: ClassVar[tuple[ActionKind, ...]] = ANY_ACTION

    settings: Any
    phases: tuple[Phase, ...]
    targets: tuple[Target, ...] = ()
    noise_width: int = 0  # Standard normal draws per row, delivered as `Batch.noise`.

    def policy(self, seen: Observation) -> Tensor:
        """Probabilities [B, A], or a Gaussian's mean and standard deviation [B, 2, C]. No exploration."""
        raise NotImplementedError

    def predicted_outcomes(self, seen: Observation) -> Tensor | None:
        """[B, 1 + M, A] one-step reward and metrics, in the logs' units, to export beside the policy."""
        return None
