"""What to train, and how to judge it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from pipeline.config.section import Duration, Name, Section, Share, refuse_unknown
from pipeline.errors import InputError, imported, require, suggestion
from pipeline.schema import ActionKind

if TYPE_CHECKING:  # Torch takes a second to import, and only a config that names candidates needs it.
    from pipeline.algorithms.base import Algorithm, Settings

MAX_GRID = 64
NEEDS_PROPENSITIES = (
    "corrects for the logging policy, so it needs true logs.propensity (or correction: none, which is biased)"
)


class Candidate(Section):
    """Keys other than these are the algorithm's settings."""

    model_config = ConfigDict(extra="allow")

    name: Name
    algorithm: str
    steps: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    gamma: float | None = Field(None, ge=0, le=1)

    @property
    def forms(self) -> tuple[type["Algorithm"], ...]:
        from pipeline.algorithms import ALGORITHMS
        from pipeline.algorithms.base import Algorithm

        if ":" in self.algorithm:
            own = imported(self.algorithm)
            require(
                isinstance(own, type) and issubclass(own, Algorithm), f"{self.algorithm} is not a subclass of Algorithm"
            )
            return (own,)
        require(
            self.algorithm in ALGORITHMS,
            f"unknown algorithm {self.algorithm!r}. {suggestion(self.algorithm, ALGORITHMS)}",
        )
        return ALGORITHMS[self.algorithm]

    @property
    def settings(self) -> "Settings":
        declared, given = self.forms[0].Settings, self.model_extra or {}
        refuse_unknown(given, [*Candidate.model_fields, *(f.name for f in dataclasses.fields(declared))])
        return TypeAdapter(declared).validate_python(given)

    def implementation(self, kinds: Sequence[ActionKind]) -> type["Algorithm"]:
        """Its form for one of these kinds of action."""
        for form in self.forms:
            if set(form.kinds) & set(kinds):
                return form
        from pipeline.algorithms import ALGORITHMS

        fitting = [name for name, forms in ALGORITHMS.items() if any(kinds[0] in form.kinds for form in forms)]
        raise InputError(
            f"candidate {self.name!r}: {self.algorithm} cannot learn "
            f"{' or '.join(kinds)} actions. Use {', '.join(fitting)}."
        )

    @model_validator(mode="after")
    def _valid_settings(self) -> Self:
        _ = self.settings
        return self


def _with_grids_expanded(candidates: object) -> object:
    return [point for each in candidates for point in _grid(each)] if isinstance(candidates, list) else candidates


def _grid(candidate: object) -> list[object]:
    """`grid: {alpha: [0.1, 1]}` stands for a candidate with each combination of the listed values."""
    if not isinstance(candidate, dict) or "grid" not in candidate:
        return [candidate]
    fixed = dict(candidate)
    grid, name = fixed.pop("grid"), fixed.pop("name", fixed.get("algorithm", "grid"))
    require(
        isinstance(grid, dict) and all(isinstance(values, list) and values for values in grid.values()),
        f"the grid of {name!r} must give a list for each setting, as in grid: {{alpha: [0.1, 1]}}",
    )
    for key in grid:
        require(key not in candidate, f"{name!r} has {key} both in its grid and outside it")
    size = math.prod(map(len, grid.values()))
    require(size <= MAX_GRID, f"the grid of {name!r} has {size:,} points, and the limit is {MAX_GRID}")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    labels = ["".join(f"-{key}={value}".replace(" ", "") for key, value in point.items()) for point in points]
    return [{**fixed, **point, "name": f"{name}{label}"} for point, label in zip(points, labels, strict=True)]


class Online(Section):
    simulator: str
    rounds: int = Field(20, ge=2)
    episodes: PositiveInt = 20
    keep: PositiveInt | None = None


class Train(Section):
    workers: int = Field(1, ge=0)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    steps: PositiveInt | Literal["auto"] = "auto"
    batch_size: PositiveInt | Literal["auto"] = "auto"
    pool_mb: PositiveFloat = 2048
    budget_minutes: PositiveFloat | None = None
    start_from: Literal["scratch", "champion"] = "scratch"
    checkpoint_seconds: float = Field(30, ge=0)
    heldout_curves: bool = True
    candidates: Annotated[list[Candidate] | None, BeforeValidator(_with_grids_expanded)] = None
    online: Online | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require(not (self.online and self.budget_minutes), "budget_minutes cannot be used with online")
        return self


class Policy(Section):
    name: Name
    uniform: bool = False
    constant: str | bool | list[float] | dict[str, float] | None = None
    bandwidth: PositiveFloat = 0.1
    model: str | None = None
    column: str | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = self.uniform + sum(source is not None for source in (self.constant, self.model, self.column))
        require(given == 1, "give exactly one of uniform, constant, model and column")
        return self


class Evaluate(Section):
    holdout: Share = 0.2
    max_rows: PositiveInt = 1_000_000
    horizon: PositiveInt | Duration | None = Field(None, union_mode="left_to_right")
    segment: str | None = None
    policies: list[Policy] = []
    simulator: str | None = None
    rollouts: PositiveInt = 50
