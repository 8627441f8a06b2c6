"""What a dataset and a batch hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # Spark's executors import this module, and need no torch.
    from torch import Tensor

Array = NDArray[Any]
ActionKind = Literal["discrete", "parametric", "continuous"]
FeatureType = Literal["binary", "probability", "enum", "continuous", "boxcox", "quantile", "passthrough"]

UNSEEN = -1  # The code of a text that is not among a field's levels.


@dataclass(frozen=True)
class Field:
    """One value in a log row, stored as one float32: a number, or a text's index in `levels`."""

    path: tuple[str | int, ...]  # Column, then keys and positions within it.
    levels: tuple[str, ...] | None = None
    lenient: bool = False  # Declared a number though logged as text, so other text means missing.
    member: bool = False  # The path ends in a name, and the value is 1 where the list above it holds that name.
    dates: Literal["plain", "day_first", "month_first"] | None = None  # Times logged as text, and how 01/02 is read.
    decimal: str | None = None  # Amounts logged as text, such as $1,234.56 or 45,3 %: their decimal mark.

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def is_plain(self) -> bool:
        """A number that needs no reading."""
        return self.levels is None and not self.dates and not self.decimal

    def answers_to(self, name: str) -> bool:
        return name in (self.name, str(self.path[0]), str(self.path[-1]))


@dataclass(frozen=True)
class Feature:
    """How one field is normalised. Which parameters matter depends on `type`."""

    source: int  # Index of the field.
    type: FeatureType
    mean: float = 0.0
    std: float = 1.0
    shift: float = 0.0
    power: float = 1.0
    values: tuple[float, ...] = ()  # An enum's values, or quantile boundaries.
    presence: bool = False  # Followed by a column that is 1 where the value is present.


@dataclass(frozen=True)
class Picture:
    """A column of pictures."""

    path: tuple[str | int, ...]
    channels: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the columns of `Rows` mean. It is stored with each dataset and each model."""

    kind: ActionKind
    state: tuple[Field, ...]
    state_features: tuple[Feature, ...] = ()
    actions: tuple[str, ...] = ()  # Discrete: their names.
    action_fields: tuple[Field, ...] = ()  # Parametric: a candidate's features. Continuous: the dimensions.
    action_features: tuple[Feature, ...] = ()  # Parametric, or with `items`.
    # Discrete, with `logs.items`: each action's raw `action_fields`, None where missing.
    items: tuple[tuple[float | None, ...], ...] = ()
    choices: int = 0  # The number of discrete actions, or the most candidates in a row.
    low: tuple[float, ...] = ()  # Continuous: the bounds of each dimension.
    high: tuple[float, ...] = ()
    allowed_path: tuple[str | int, ...] = ()  # Where the logs list the allowed actions, if they do.
    action_is_text: bool = False  # Discrete: the logs spell actions as strings, not as numbers or booleans.
    action_is_index: bool = False  # Parametric: the logs give the chosen candidate's position.
    dsjson: bool = False  # Requests are Vowpal Wabbit events.
    metrics: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = ()  # All of one height and width.
    frames: int = 1  # How many rows' pictures make an observation.

    @property
    def picture(self) -> tuple[int, int, int]:
        """One row's shape, with every column's channels."""
        return (sum(p.channels for p in self.pictures), *self.pictures[0].shape[1:]) if self.pictures else (0, 0, 0)

    @property
    def pixels(self) -> tuple[int, int, int]:
        """An observation's shape, with every frame's channels."""
        return self.frames * self.picture[0], *self.picture[1:]

    def within_bounds(self, action: Array) -> Array:
        """[n] bool. No served policy takes an action beyond them, so importance weights there are 0."""
        return np.asarray(
            ((action >= self.low) & (action <= self.high)).all(1) if self.low else np.ones(len(action), bool)
        )

    @property
    def outcomes(self) -> tuple[str, ...]:
        return ("reward", *self.metrics)


def metric_column(index: int) -> str:
    """Petastorm's column names must be identifiers, so the user's names stay in the manifest."""
    return f"metric_{index}"


def policy_column(index: int) -> str:
    return f"policy_{index}"


@dataclass(frozen=True)
class Part:
    """One Parquet file: a single row group of whole episodes."""

    name: str
    heldout: bool
    rows: int
    episodes: int
    transitions: int
    bytes: int
    checksum: int | None = None  # CRC-32.
    first_draw: float = 0.0
    last_day: str = ""  # With `logs.time`.


@dataclass(frozen=True, kw_only=True)
class Manifest:
    layout: Layout
    parts: tuple[Part, ...]  # In order of `first_draw`.
    holdout: float
    timed: bool  # `order` is a timestamp, so times are in seconds.
    end_time: float  # The latest `order` in the logs, in the units of `Rows.time`.
    counts: dict[str, int]
    rejections: dict[str, int]  # Episodes by reason.
    left_out: tuple[str, ...] = ()  # Fields with too few values to fit.
    days: dict[str, int] = field(default_factory=dict)  # Accepted rows by ISO day in UTC, with `logs.time`.
    continued: bool = False  # Some episodes began before the window. The column `continued` marks their rows.
    segments: tuple[str, ...] = ()  # With `logs.time`: the folders beside this one that hold the parts.
    indexes: tuple[str, ...] = ()  # Likewise, those that say which log files hold which episodes.
    actions_taken: dict[str, int] = field(default_factory=dict)  # By name, or by a candidate's position.
    reward_sum: float | None = None
    propensity_range: tuple[float, float] | None = None

    def split(self, *, heldout: bool) -> list[Part]:
        return [part for part in self.parts if part.heldout == heldout]


class Ending(IntEnum):
    """Set on an episode's last row."""

    NONE = 0
    TERMINAL = 1
    TRUNCATED = 2
    RUNNING = 3  # No flag: treated as truncated, but it is unfinished, and later logs may extend it.
    PRESUMED_TRUNCATED = 4  # No flag, and `logs.last_row` says truncated.


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Logged steps, as whole episodes in order. The next state of a row is the next row."""

    state: Array  # [n, F] float32, raw; NaN where missing
    action: Array  # [n] index, or [n, C] raw values; 0 on an end marker
    acted: Array  # [n] bool; False on an end marker
    allowed: Array  # [n, A] bool; A = 0 for continuous actions
    candidates: Array  # [n, A, G] float32, raw; G = 0 unless parametric
    propensity: Array  # [n]; NaN where it was not logged
    outcome: Array  # [n, 1 + M]: the reward, then the metrics
    time: Array  # [n] float64: since the episode's first row
    ending: Array  # [n] Ending
    picture: Array = field(default_factory=lambda: np.empty((0, 0, 0, 0), np.uint8))  # [n, C, H, W] bytes
    extra: dict[str, Array] = field(default_factory=dict)  # Other dataset columns, when asked for.

    def __post_init__(self) -> None:
        if not self.picture.shape[1]:
            object.__setattr__(self, "picture", np.empty((len(self), 0, 0, 0), np.uint8))

    def __len__(self) -> int:
        return len(self.acted)

    def __getitem__(self, index: Array | slice) -> Self:
        size = len(self.acted[index])
        given = {name: getattr(self, name) for name in _ROW_COLUMNS}
        columns = {name: _repeated(x, size) if _is_repeated(x) else x[index] for name, x in given.items()}
        return type(self)(**columns, extra={name: column[index] for name, column in self.extra.items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return replace(parts[0], extra=dict(parts[0].extra))
        columns = {name: _joined([getattr(part, name) for part in parts]) for name in _ROW_COLUMNS}
        return cls(**columns, extra={k: np.concatenate([p.extra[k] for p in parts]) for k in parts[0].extra})

    @property
    def episode(self) -> Array:
        """[n] Each row's episode, numbered from 0."""
        last = self.ending != Ending.NONE
        return np.cumsum(last) - last

    @property
    def starts_transition(self) -> Array:
        """[n] bool. A last row does so only if terminal: otherwise what followed it is unknown."""
        return self.acted & (self.ending <= Ending.TERMINAL)


_ROW_COLUMNS = [column.name for column in fields(Rows) if column.name != "extra"]


def _is_repeated(column: Array) -> bool:
    """`allowed` is one broadcast row when all are: with thousands of actions, a copy would dwarf the rest."""
    return column.ndim == 2 and column.size > 0 and column.strides[0] == 0


def _repeated(column: Array, size: int) -> Array:
    return np.broadcast_to(column[0], (size, column.shape[1]))


def _joined(columns: Sequence[Array]) -> Array:
    if all(_is_repeated(column) and (column[0] == columns[0][0]).all() for column in columns):
        return _repeated(columns[0], sum(map(len, columns)))
    return np.concatenate(columns)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What an algorithm needs to know of the data in order to build its networks."""

    kind: ActionKind
    state_width: int  # After normalisation.
    choices: int
    action_width: int  # A candidate's normalised features, or a continuous action's dimensions.
    scale: tuple[float, ...]  # Per outcome, the spread of logged returns. Batches are in these units.
    level: tuple[float, ...]  # Per outcome, the mean logged return, in units of `scale`.
    horizon: float  # About how many steps ahead a decision matters. Exactly 1 for a bandit.
    episode_length: float = 1.0  # The mean, in transitions.
    pixels: tuple[int, int, int] = (0, 0, 0)  # An observation's channels, height and width.
    frames: int = 1
    vector_width: int = 0  # The state's first columns. The rest are a thumbnail of the pixels.
    items: tuple[tuple[float, ...], ...] = ()  # Discrete actions' normalised features, if they have any.
    extremes: tuple[float, float] = (-math.inf, math.inf)  # Of the logged returns, in units of `scale`.
    transitions: int = 0  # In the whole training split.

    @property
    def step_scale(self) -> float:
        """One step's share of the spread of returns, since variances add: a natural unit for advantages."""
        return float(self.horizon**-0.5)


class Observation(NamedTuple):
    state: Tensor  # [B, D], normalised
    allowed: Tensor  # [B, A] bool
    candidates: Tensor  # [B, A, G], normalised
    pixels: Tensor  # [B, C, H, W] bytes; empty without pictures


class Batch(NamedTuple):
    now: Observation
    next: Observation  # A finite placeholder where `discount` is 0; it may allow no action.
    action: Tensor  # [B] index, or [B, C] in (-1, 1)
    next_action: Tensor
    has_next_action: Tensor  # [B] bool
    reward: Tensor  # [B], summed over the transition's steps
    discount: Tensor  # [B], with gamma; 0 where the episode terminated
    outcome: Tensor  # [B, 1 + M], of the first step alone
    row: Tensor  # [B] position in the pool's rows
    next_row: Tensor  # [B]
    noise: Tensor  # [B, Algorithm.noise_width], standard normal
    note: Tensor  # [B, ...] `Algorithm.note` of `now`
    next_note: Tensor
