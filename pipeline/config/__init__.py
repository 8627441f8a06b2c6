"""What the user says. docs/config.md explains each setting."""

import datetime
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    ValidationError,
    model_validator,
)
from upath import UPath

from pipeline.config.learning import NEEDS_PROPENSITIES, Evaluate, Train
from pipeline.config.logs import Features, Logs
from pipeline.config.operations import Cluster, Nightly, Promote, Tracking
from pipeline.config.section import Duration, Name, Section
from pipeline.config.yaml_text import parse_yaml
from pipeline.errors import InputError, require, suggestion
from pipeline.locations import in_mlflow, locate
from pipeline.secrets import redact
from pipeline.serving.values import NUMERIC_DATE, instant

Source = str | os.PathLike[str] | Mapping[str, Any]
RESERVED_NAMES = ("logged", "champion")


def _day(given: object) -> object:
    today = datetime.datetime.now(datetime.UTC).date()
    # As text, a number such as 20250131 cannot be taken for a count of seconds.
    named = {"today": today, "yesterday": today - datetime.timedelta(1), "None": None}
    try:
        return named[str(given)] if str(given) in named else datetime.date.fromisoformat(str(given))
    except ValueError:
        moment = None if ":" in str(given) else instant(str(given), None)
    doubt = ", and its day may come first or second" * bool(NUMERIC_DATE.match(str(given)))
    if moment is None:
        raise InputError(f"{given!r} is not a day such as 2025-01-31, today or yesterday{doubt}")
    return datetime.datetime.fromtimestamp(moment, datetime.UTC).date()


class Config(Section):
    name: Name
    output: Annotated[UPath, PlainValidator(locate), PlainSerializer(str)]
    gamma: float = Field(0.99, ge=0, le=1)
    time_unit: PositiveFloat | Duration | None = Field(None, union_mode="left_to_right")
    seed: int = Field(0, ge=0)
    date: Annotated[datetime.date | None, BeforeValidator(_day)] = None  # The last day of logs to use, in UTC.
    logs: Logs
    features: Features = Features()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    promote: Promote = Promote()
    tracking: Tracking = Tracking()
    cluster: Cluster = Cluster()
    nightly: Nightly = Field(default_factory=Nightly)

    @property
    def substance(self) -> dict[str, Any]:
        """The settings that bear on the result. The others say where it runs, and may hold credentials."""
        return self.model_dump(mode="json", exclude={"tracking", "cluster", "nightly"})

    @property
    def places(self) -> dict[str, list[str]]:
        """The paths and URLs that a run writes to and reads logs from, by setting."""
        return {"output": [str(self.output)], **{f"{key}.path": each.path for key, each in self.logs.sources.items()}}

    @property
    def holdout(self) -> float:
        """With nothing to train, every episode is scored."""
        return 1.0 if self.train.candidates == [] else self.evaluate.holdout

    @property
    def policy_columns(self) -> list[str]:
        return [policy.column for policy in self.evaluate.policies if policy.column]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        composed = unicodedata.normalize("NFC", self.name)  # macOS writes accents apart from their letters.
        require(re.fullmatch(r"\w[\w .-]*", composed) is not None, "name may hold letters, digits, spaces, _ . and -")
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


def read_config(source: Source, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """What the user wrote, with the overrides applied, and not yet checked."""
    if isinstance(source, Mapping):
        given = dict(source)
    else:
        require(Path(source).is_file(), f"there is no config file at {source}")
        given = parse_yaml(Path(source).read_bytes(), str(source))
        require(isinstance(given, dict), f"{source} must hold settings such as 'name:' and 'logs:'")
    for override in overrides:
        key, equals, text = override.partition("=")
        require(bool(equals), f"the override {redact(override)!r} must look like train.steps=500")
        given = _with(given, key.split("."), parse_yaml(text, f"the value of {key}"))
    return given


def load_config(source: Source, overrides: Sequence[str] = (), base: Path | None = None) -> Config:
    """Relative paths start at `base`: by default the config file's folder, or for a mapping the working one."""
    given = read_config(source, overrides)
    base = base or (Path.cwd() if isinstance(source, Mapping) else Path(source).absolute().parent)
    output = locate(given.get("output") or f"runs/{given.get('name')}", base)
    try:
        config = Config.model_validate({**given, "output": output})
    except ValidationError as error:
        raise InputError(f"bad config: {'; '.join(dict.fromkeys(_problems(error)))}") from None
    require(not set("#?") & set(str(config.output)), f"Petastorm cannot use a path with # or ?: {config.output}")
    require(
        not (config.output.protocol and set("*[") & set(str(config.output))),
        f"output: an object store would take * or [ for a pattern: {config.output}",
    )
    config.logs.resolve(lambda path: str(locate(path, base)))
    for policy in config.evaluate.policies:
        if policy.model and not in_mlflow(policy.model):
            policy.model = str(locate(policy.model, base))
    if (uri := config.tracking.uri) and uri.startswith("sqlite:///"):
        config.tracking.uri = f"sqlite:///{base / uri.removeprefix('sqlite:///')}"
    return config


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
            what += f", not {redact(repr(problem['input'])):.60}"
        yield f"{where}: {what}" if where else what
