"""Where the logs are, and what their columns mean."""

import codecs
import unicodedata
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    model_validator,
)

from pipeline.config.section import Duration, Names, Section
from pipeline.errors import InputError, require
from pipeline.schema import ActionKind, FeatureType

Sql = Annotated[str, AfterValidator(lambda text: unicodedata.normalize("NFC", text))]  # As text logs are read.


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise InputError(f"{name!r} is not an encoding such as utf-8, utf-16 or cp1252") from None


class Source(Section):
    """Where a table is, and how it is written."""

    path: Names = []
    table: str | None = None
    query: str | None = None
    format: Literal["parquet", "json", "csv", "dsjson"] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    separator: str | None = Field(None, min_length=1, max_length=1)
    header_line: PositiveInt | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    derive: dict[str, Sql] = {}
    where: Sql | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        require(sum(map(bool, (self.path, self.table, self.query))) == 1, "give exactly one of path, table and query")
        return self


class Items(Source):
    key: str
    features: Names = Field(["*"], min_length=1)


class Outcomes(Source):
    key: str
    time: str | None = None
    wait: Duration | None = None

    @model_validator(mode="after")
    def _timed(self) -> Self:
        require(bool(self.time) or not self.wait, "wait needs time: the column that says when an outcome happened")
        return self


class Logs(Source):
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
    outcomes: Outcomes | None = None
    propensity: str | None = None
    policy: str | None = None
    terminal: str | None = None
    truncated: str | None = None
    last_row: Literal["terminal", "truncated"] | None = None
    max_rejected: float = Field(0.001, ge=0, le=1)

    @property
    def sources(self) -> dict[str, Source]:
        """By the setting that holds each."""
        named = {"logs": self, "logs.items": self.items, "logs.outcomes": self.outcomes}
        return {key: source for key, source in named.items() if source}

    def resolve(self, locate: Callable[[str], str]) -> None:
        """Apply `locate` to every path."""
        for source in self.sources.values():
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
        if self.outcomes:
            self.id = self.id or self.outcomes.key
            require(
                self.id != self.episode,
                "outcomes are joined to decisions, not to episodes: set id to the column that identifies a decision",
            )
        if self.outcomes and self.outcomes.wait:
            self.time = self.time or self.order
            require(bool(self.time), "outcomes.wait needs time: the column that says when each decision was made")
        require(bool(self.time) or not self.window, "window needs time: the column that says when each row happened")
        require("reward" not in self.metrics, "a metric cannot be named 'reward'")
        return self


class Features(Section):
    types: dict[str, FeatureType | Literal["category", "set"]] = {}
    boxcox: bool = True
    quantile: bool = True
    presence: bool = True
    sample: int = Field(100_000, ge=20)
    max_categories: PositiveInt = 100
