"""What every section of the config is made of."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from pipeline.errors import InputError, require, suggestion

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
            refuse_unknown(given, list(cls.model_fields))
        if isinstance(given, dict):  # A key with no value, as `init` leaves one, is still to be given.
            needed = {name for name, field in cls.model_fields.items() if field.is_required()}
            return {key: value for key, value in given.items() if value is not None or key not in needed}
        return {} if given is None else given


def refuse_unknown(given: Mapping[str, object], known: list[str]) -> None:
    for key in given:
        require(key in known, f"unknown key {key!r}. {suggestion(str(key), known)}")
