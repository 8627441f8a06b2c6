"""What the user says. docs/config.md explains each setting."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from pipeline.algorithms import ALGORITHMS
from pipeline.algorithms.base import Algorithm, Settings
from pipeline.errors import InputError, imported, require, suggestion
from pipeline.schema import ActionKind, FeatureType

RESERVED_NAMES = ("logged", "champion")
NEEDS_PROPENSITIES = (
    "corrects for the logging policy, so it needs true logs.propensity (or correction: none, which is biased)"
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def seconds(duration: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", duration)
    if not match or not float(match[1]):
        raise InputError(f"{duration!r} is not a duration such as 90s, 15m, 12h, 7d or 2w")
    return float(match[1]) * _SECONDS[match[2]]


def _duration(text: str) -> str:
    seconds(text)
    return text


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


Duration = Annotated[str, AfterValidator(_duration)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Share = Annotated[float, Field(gt=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            _refuse_unknown(given, list(cls.model_fields))
        return {} if given is None else given


def _refuse_unknown(given: Mapping[str, object], known: list[str]) -> None:
    for key in given:
        require(key in known, f"unknown key {key!r}. {suggestion(str(key), known)}")


class Logs(Section):
    path: Names = Field(min_length=1)
    format: Literal["parquet", "json", "csv"] | None = None
    episode: str | None = None
    order: str | None = None
    id: str | None = None
    state: Names
    images: Names = []
    frames: int = Field(3, ge=1, le=16)
    action: Names = Field(min_length=1)
    action_kind: ActionKind | None = None
    actions: list[str] | None = None
    allowed: str | None = None
    action_bounds: dict[str, tuple[float, float]] | tuple[float, float] | None = None
    out_of_bounds: Literal["refuse", "clip"] = "refuse"
    reward: str
    reward_bonus: dict[str, float] = {}
    metrics: Annotated[Names, AfterValidator(lambda names: sorted(set(names)))] = []
    propensity: str | None = None
    terminal: str | None = None
    truncated: str | None = None
    last_row: Literal["terminal", "truncated"] | None = None
    derive: dict[str, str] = {}
    where: str | None = None
    max_rejected: float = Field(0.001, ge=0, le=1)

    @property
    def possible_kinds(self) -> tuple[ActionKind, ...]:
        """As far as can be told without reading the logs."""
        if self.action_kind:
            return (self.action_kind,)
        if self.action_bounds or len(self.action) > 1:
            return ("continuous",)
        return ("discrete",) if self.actions else ("discrete", "parametric", "continuous")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require(not self.episode or bool(self.order), "episode needs order: the column that orders its rows")
        require(
            not self.episode or bool(self.terminal or self.truncated or self.last_row),
            "say how episodes end: name a terminal or truncated column, or set last_row to terminal "
            "(nothing more can be earned) or truncated (recording stopped while the process went on)",
        )
        require(bool(self.state or self.images), "state must name at least one column")
        require("reward" not in self.metrics, "a metric cannot be named 'reward'")
        return self


class Features(Section):
    types: dict[str, FeatureType | Literal["category"]] = {}
    boxcox: bool = True
    quantile: bool = True
    presence: bool = True
    sample: int = Field(100_000, ge=20)
    max_categories: PositiveInt = 100


class Candidate(Section):
    """Keys other than these are the algorithm's settings."""

    model_config = ConfigDict(extra="allow")

    name: Name
    algorithm: str
    steps: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    gamma: float | None = Field(None, ge=0, le=1)

    @property
    def forms(self) -> tuple[type[Algorithm], ...]:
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
    def settings(self) -> Settings:
        declared, given = self.forms[0].Settings, self.model_extra or {}
        _refuse_unknown(given, [*Candidate.model_fields, *(f.name for f in dataclasses.fields(declared))])
        return TypeAdapter(declared).validate_python(given)

    def implementation(self, kinds: Sequence[ActionKind]) -> type[Algorithm]:
        """Its form for one of these kinds of action."""
        for form in self.forms:
            if set(form.kinds) & set(kinds):
                return form
        fitting = [name for name, forms in ALGORITHMS.items() if any(kinds[0] in form.kinds for form in forms)]
        raise InputError(
            f"candidate {self.name!r}: {self.algorithm} cannot learn "
            f"{' or '.join(kinds)} actions. Use {', '.join(fitting)}."
        )

    @model_validator(mode="after")
    def _valid_settings(self) -> Self:
        _ = self.settings
        return self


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
    checkpoint_seconds: float = Field(60, ge=0)
    heldout_curves: bool = True
    candidates: list[Candidate] | None = None
    online: Online | None = None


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


class Guardrail(Section):
    max: float | None = None
    min: float | None = None
    max_increase: float | None = None
    max_decrease: float | None = None

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        require(bool(self.model_dump(exclude_none=True)), "give max, min, max_increase or max_decrease")
        return self


class Promote(Section):
    confidence: float = Field(0.95, ge=0.5, lt=1)
    approval: Literal["auto", "manual"] = "auto"
    guardrails: dict[str, Guardrail] = {}
    allow_fitted_propensities: bool = False


class Tracking(Section):
    uri: str | None = None


class Config(Section):
    name: Name
    output: Path
    gamma: float = Field(0.99, ge=0, le=1)
    time_unit: PositiveFloat | Duration | None = Field(None, union_mode="left_to_right")
    seed: int = Field(0, ge=0)
    logs: Logs
    features: Features = Features()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    promote: Promote = Promote()
    tracking: Tracking = Tracking()

    @property
    def holdout(self) -> float:
        """With nothing to train, every episode is scored."""
        return 1.0 if self.train.candidates == [] else self.evaluate.holdout

    @property
    def policy_columns(self) -> list[str]:
        return [policy.column for policy in self.evaluate.policies if policy.column]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require(re.fullmatch(r"\w[\w .-]*", self.name) is not None, "name may hold letters, digits, spaces, _ . and -")
        names = [policy.name for policy in (*(self.train.candidates or ()), *self.evaluate.policies)]
        for name in names:
            require(names.count(name) == 1, f"two candidates or policies are named {name!r}")
            require(name not in RESERVED_NAMES, f"the name {name!r} is reserved: call that policy something else")
        for metric in self.promote.guardrails:
            known = ["reward", *self.logs.metrics]
            require(metric in known, f"guardrail {metric!r} is not in logs.metrics. {suggestion(metric, known)}")
        for candidate in self.train.candidates or ():
            form, who = (
                candidate.implementation(self.logs.possible_kinds),
                f"candidate {candidate.name!r}: {candidate.algorithm}",
            )
            require(bool(self.logs.images) or not form.needs_pictures, f"{who} needs logs.images")
            require(
                bool(self.logs.propensity) or not candidate.settings.needs_propensities, f"{who} {NEEDS_PROPENSITIES}"
            )
        require(
            not (self.train.online and (self.logs.metrics or self.logs.allowed)),
            "train.online cannot be used with logs.metrics or logs.allowed, which a simulator lacks",
        )
        require(
            bool(self.logs.episode) or self.evaluate.horizon is None,
            "evaluate.horizon needs logs.episode: without it, every row is a whole episode",
        )
        return self


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Relative paths start at the config file, or at the working folder if `source` is a mapping."""
    if isinstance(source, Mapping):
        given, base = dict(source), Path.cwd()
    else:
        require(Path(source).is_file(), f"there is no config file at {source}")
        given, base = _parse(Path(source).read_bytes(), str(source)), Path(source).absolute().parent
        require(isinstance(given, dict), f"{source} must hold settings such as 'name:' and 'logs:'")
    for override in overrides:
        key, equals, text = override.partition("=")
        require(bool(equals), f"the override {override!r} must look like train.steps=500")
        given = _with(given, key.split("."), _parse(text, override))
    try:
        config = Config.model_validate({**given, "output": given.get("output") or f"runs/{given.get('name')}"})
    except ValidationError as error:
        raise InputError(f"bad config: {'; '.join(dict.fromkeys(_problems(error)))}") from None
    config.output = _local(given.get("output") or config.output, base, "output")
    require(not set("#?") & set(str(config.output)), f"Petastorm cannot use a path with # or ?: {config.output}")
    config.logs.path = [str(_local(path, base, "logs.path")) for path in config.logs.path]
    for policy in config.evaluate.policies:
        if policy.model and ":/" not in policy.model:
            policy.model = str(_local(policy.model, base, "model"))
    if (uri := config.tracking.uri) and uri.startswith("sqlite:///"):
        config.tracking.uri = f"sqlite:///{base / uri.removeprefix('sqlite:///')}"
    return config


def _local(path: str | Path, base: Path, key: str) -> Path:
    text = str(path).removeprefix("file://")
    require("://" not in text, f"{key}: {text.partition('://')[0]}:// is not supported. Give a local or mounted path.")
    return Path(os.path.normpath(base / Path(text).expanduser()))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and keeps words such as `no` and ids such as `007` as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: list[object] = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if isinstance(value, str) and re.fullmatch(r"(?i)yes|no|on|off|0\d+|\d+[:-][\d:-]+", value):
            return "tag:yaml.org,2002:str"
        return str(super().resolve(kind, value, implicit))


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def _with(node: Any, path: list[str], value: object) -> Any:
    """A copy of `node` with `value` at `path`. A number picks an item of a list."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(node, list):
        require(key.isdigit() and int(key) < len(node), f"cannot override item {key!r} of a list of {len(node)}")
        return [_with(item, rest, value) if i == int(key) else item for i, item in enumerate(node)]
    section = node if isinstance(node, dict) else {}
    return {**section, key: _with(section.get(key), rest, value)}


def _problems(error: ValidationError) -> Iterator[str]:
    for problem in error.errors():
        # A union's members appear in the location too, as their types.
        where = ".".join(
            str(part) for part in problem["loc"] if not re.search(r"\[|^constrained-|^(str|bool)$", str(part))
        )
        what = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            what = "is required"
        elif problem["type"] != "value_error":
            what += f", not {problem['input']!r:.60}"
        yield f"{where}: {what}" if where else what
