"""Requests, as dicts or as a data frame, to the floats that preprocessing would store for them."""

import math
import struct
from collections.abc import Mapping, Sequence
from itertools import starmap
from operator import itemgetter
from typing import Any

import numpy as np

from .values import MISSING, Array, RequestError, code_of, fold, is_absent, number, text, unquoted

Keys = Sequence[str | int]
Requests = Any  # A sequence of mappings, or a pandas data frame.
_NOT_PLAIN = (LookupError, TypeError, ValueError, OverflowError, struct.error)


class Reader:
    """Records to the floats that preprocessing would store for them."""

    def __init__(self, fields: Sequence[Mapping[str, Any]]) -> None:
        self.width, self.columns = len(fields), list(dict.fromkeys(str(field["path"][0]) for field in fields))
        siblings: dict[tuple[str | int, ...], dict[int, Mapping[str, Any]]] = {}
        self.categories = []
        for index, field in enumerate(fields):
            if field["levels"] is None:
                siblings.setdefault(tuple(field["path"][:-1]), {})[index] = field
            else:
                self.categories.append((index, field["path"], {text(t): i for i, t in enumerate(field["levels"])}))
        self.numbers = [
            (parent, _places(list(alike)), _Numbers([*alike.values()])) for parent, alike in siblings.items()
        ]
        self.names = [".".join(map(str, field["path"])) for field in fields]

    def read(self, records: Requests) -> Array:
        matrix = np.empty((len(records), self.width), np.float32)
        if not len(records):
            return matrix
        for parent, places, numbers in self.numbers:
            matrix[:, places] = numbers.read(follow(records, parent) if parent else records)
        for index, path, codes in self.categories:
            matrix[:, index] = [
                codes[value] if type(value) is str and value in codes else code_of(value, codes)
                for value in follow(records, path)
            ]
        if np.isinf(matrix).any():
            raise RequestError(f"the feature {self.names[np.isinf(matrix).any(0).argmax()]!r} is infinite in a request")
        return matrix


def _places(indices: list[int]) -> slice | Array:
    return slice(indices[0], indices[-1] + 1) if indices[-1] - indices[0] == len(indices) - 1 else np.array(indices)


class _Numbers:
    """The numeric fields of one record, map or list. Where all are there as numbers, they are copied in one call."""

    def __init__(self, fields: Sequence[Mapping[str, Any]]) -> None:
        self.fields, keys = fields, [field["path"][-1] for field in fields]
        self.top, self.is_set = len(fields[0]["path"]) == 1, bool(fields[0].get("member"))
        self.place = {fold(key) if self.top else key: index for index, key in enumerate(keys)}
        self.pick = itemgetter(*keys, keys[0])  # With one key, it would give no tuple.
        self.pack = struct.Struct(f"={len(keys) + 1}f").pack

    def read(self, containers: Requests) -> Array:
        if _is_frame(containers):
            return np.array([self._series(containers, field) for field in self.fields]).T
        try:
            packed = b"".join(starmap(self.pack, map(self.pick, containers)))
        except _NOT_PLAIN:
            packed = b"".join(map(self._packed, containers))
        return np.frombuffer(packed, np.float32).reshape(len(containers), -1)[:, :-1]

    def _series(self, frame: Any, field: Mapping[str, Any]) -> Array:
        name = field["path"][0] if field["path"][0] in frame else columns_of(frame).get(fold(field["path"][0]))
        values = np.full(len(frame), np.nan) if name is None else frame[name].to_numpy()
        with np.errstate(over="ignore"):
            return np.array(
                values if values.dtype.kind in "fiub" else [number(x, field) for x in frame[name]], np.float32
            )

    def _packed(self, given: Any) -> bytes:
        row, items = [math.nan] * (len(self.fields) + 1), _container(given) or {}
        for key, value in dict.fromkeys(map(text, items.values()), 1.0).items() if self.is_set else items.items():
            if (index := self.place.get(fold(key) if self.top else key)) is not None:
                row[index] = value if type(value) is float else number(value, self.fields[index])
        try:
            return self.pack(*row)
        except OverflowError:
            return self.pack(*(math.inf if abs(value) > 3.4e38 else value for value in row))


def _is_frame(records: Requests) -> bool:
    return hasattr(records, "columns")


def columns_of(records: Requests) -> dict[str, Any]:
    """Every column, by its folded name."""
    names = records.columns if _is_frame(records) else set().union(*records)
    return {fold(str(name)): name for name in names}


def column(records: Requests, name: str) -> list[Any]:
    """As in the logs, a column's letter case does not matter."""
    if _is_frame(records):
        spelled = name if name in records else columns_of(records).get(fold(name))
        return [None] * len(records) if spelled is None else list(records[spelled].tolist())
    return [record[name] if name in record else record.get(columns_of([record]).get(fold(name))) for record in records]


def follow(records: Requests, path: Keys) -> list[Any]:
    values = column(records, str(path[0]))
    for key in path[1:]:
        values = [container.get(key) if container else None for container in map(_container, values)]
    return values


def _container(value: Any) -> dict[Any, Any] | None:
    """A map, struct or list, as a dict by key or position."""
    if type(value) is dict and type(next(iter(value), "")) is str:
        return value
    if isinstance(value, str) and value.strip().lower() not in MISSING:
        value = unquoted(value)
    elif isinstance(value, str) or is_absent(value):
        return None
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if not isinstance(value, list | tuple | np.ndarray):
        raise RequestError(f"a request has {value!r:.80} where the logs have a list or a map")
    if len(value) and isinstance(value[0], tuple):  # Arrow gives a map as a list of pairs.
        return {str(key): item for key, item in value}
    return dict(enumerate(value.tolist() if isinstance(value, np.ndarray) else value))


def listed(value: Any) -> list[Any] | None:
    container = _container(value)
    if container and 0 not in container:
        raise RequestError(f"a request's allowed actions must be a list, not {value!r:.80}")
    return None if container is None else list(container.values())
