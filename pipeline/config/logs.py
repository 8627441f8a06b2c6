"""Where the logs are, and what their columns mean."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    model_validator,
)

from pipeline.config.section import Duration, Names, Section
from pipeline.errors import require
from pipeline.schema import ActionKind, FeatureType


class Items(Section):
    path: Names = Field(min_length=1)
    key: str
    features: Names = Field(["*"], min_length=1)


class Logs(Section):
    path: Names = Field(min_length=1)
    format: Literal["parquet", "json", "csv"] | None = None
    episode: str | None = None
    order: str | None = None
    id: str | None = None
    time: str | None = None
    window: Duration | None = None
    state: Names
    images: Names = []
    frames: int = Field(3, ge=1, le=16)
    action: Names = Field(min_length=1)
    action_kind: ActionKind | None = None
    actions: list[str] | None = None
    allowed: str | None = None
    action_bounds: dict[str, tuple[float, float]] | tuple[float, float] | None = None
    out_of_bounds: Literal["refuse", "clip"] = "refuse"
    items: Items | None = None
    reward: str
    reward_bonus: dict[str, float] = {}
    metrics: Annotated[Names, AfterValidator(lambda names: sorted(set(names)))] = []
    propensity: str | None = None
    policy: str | None = None
    terminal: str | None = None
    truncated: str | None = None
    last_row: Literal["terminal", "truncated"] | None = None
    derive: dict[str, str] = {}
    where: str | None = None
    max_rejected: float = Field(0.001, ge=0, le=1)

    def resolve(self, locate: Callable[[str], str]) -> None:
        """Apply `locate` to every path."""
        for source in filter(None, (self, self.items)):
            source.path = [locate(path) for path in source.path]

    @property
    def possible_kinds(self) -> tuple[ActionKind, ...]:
        """As far as can be told without reading the logs."""
        if self.action_kind:
            return (self.action_kind,)
        if self.action_bounds or len(self.action) > 1:
            return ("continuous",)
        return ("discrete",) if self.actions or self.items else ("discrete", "parametric", "continuous")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require(not self.episode or bool(self.order), "episode needs order: the column that orders its rows")
        require(
            not self.episode or bool(self.terminal or self.truncated or self.last_row),
            "say how episodes end: name a terminal or truncated column, or set last_row to terminal "
            "(nothing more can be earned) or truncated (recording stopped while the process went on)",
        )
        require(bool(self.state or self.images), "state must name at least one column")
        require(bool(self.time) or not self.window, "window needs time: the column that says when each row happened")
        require("reward" not in self.metrics, "a metric cannot be named 'reward'")
        return self


class Features(Section):
    types: dict[str, FeatureType | Literal["category"]] = {}
    boxcox: bool = True
    quantile: bool = True
    presence: bool = True
    sample: int = Field(100_000, ge=20)
    max_categories: PositiveInt = 100
