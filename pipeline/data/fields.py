"""Which single values the logs hold, and which of them are categories."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from heapq import nsmallest
from typing import Literal

import numpy as np
import pyarrow as pa

from pipeline.data.arrays import TOO_MANY_FIELDS, Columns, Path, leaves, names
from pipeline.data.limits import MAX_FIELDS, MAX_LEVELS
from pipeline.errors import InputError, require
from pipeline.schema import Field
from pipeline.serving.values import MISSING, NUMERIC_DATE, UNIT, amount, fold, instant

_SAY_WHICH = (
    "Say which it is, under features.types: category, or a numeric type such as continuous "
    "(which makes anything else missing)."
)
NUMBERS_AS_CATEGORIES = "whole numbers in text are read as categories. For amounts, set features.types to continuous."
FEW = 10  # Up to this many different numbers may be codes.
_EXACT_IN_FLOAT32 = 1 << 24
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LIKE_A_NUMBER = re.compile(r"[(+\u2212-]?((0|[1-9]\d*)([.,\xa0\u202f]\d*)*|\.\d+)([eE][+-]?\d+)?[)-]?")


def declared_type(field: Field, types: Mapping[str, str]) -> str | None:
    """Keys are names or globs, of a field or of anything that holds it."""
    if not types:
        return None
    names = [fold(Field(field.path[:end]).name) for end in range(len(field.path), 0, -1)]
    return next((types[k] for name in names for k in types if fold(k) == name or fnmatchcase(name, fold(k))), None)


def natural(name: str) -> list[str | int]:
    """Sorts x2 before x10."""
    return [*(int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))), -1, name]


def in_order(paths: Iterable[Path], names: Sequence[str]) -> list[Path]:
    """In the order of the names or globs that ask for them: a simulator's observations are matched by position."""
    exact = {fold(name): index for index, name in reversed(list(enumerate(names)))}
    globs = {name: index for name, index in exact.items() if set("*?[") & set(name)}

    def place(path: Path) -> tuple[int, list[str | int]]:
        ranks = [exact.get(fold(Field(path[: end + 1]).name), len(names)) for end in range(len(path))]
        ranks += [index for glob, index in globs.items() if fnmatchcase(fold(str(path[0])), glob)]
        return min(ranks), natural(Field(path).name)

    return sorted(paths, key=place)


def commonest(counts: Mapping[str, int], most: int = MAX_LEVELS) -> dict[str, int]:
    if len(counts) <= most:
        return dict(counts)
    return dict(nsmallest(most, counts.items(), key=lambda item: (-item[1], item[0])))


@dataclass
class Survey:
    """What has been seen at each path. Surveys of parts of the logs add up."""

    types: Mapping[str, str] = field(default_factory=dict)
    name_all: bool = False  # Count every value, as for actions.
    quoted: bool = False  # The logs write even their rewards as text, so being text makes no number a category.
    values: dict[Path, Counter[str] | None] = field(default_factory=dict)  # None for a number that is no code.
    texts: set[Path] = field(default_factory=set)

    def see(self, columns: Columns) -> "Survey":
        for path, _, values in leaves(columns, self._is_set):
            if pa.types.is_string(values.type):
                self.texts.add(path)
            known = self.values.setdefault(path, Counter())
            if known is None or (self.name_all and len(known) > MAX_LEVELS):  # Too many actions to be discrete.
                continue
            if not self._named(path) and not _may_be_codes(path, values):
                self.values[path] = None
                continue
            index, found = names(values)
            counts: Counter[str] = Counter()
            for name, count in zip(found, np.bincount(index, minlength=len(found)).tolist(), strict=True):
                if name is not None:
                    counts[name] += count
            self._add(path, counts)
        require(len(self.values) <= MAX_FIELDS, TOO_MANY_FIELDS)
        return self

    def add(self, other: "Survey") -> None:
        self.texts |= other.texts
        for path, counts in other.values.items():
            self._add(path, counts)
        require(len(self.values) <= MAX_FIELDS, TOO_MANY_FIELDS)

    def _add(self, path: Path, counts: Counter[str] | None) -> None:
        known = self.values.setdefault(path, Counter())
        if known is not None and counts is not None:
            known.update(counts)
        if known is None or counts is None or (len(known) > FEW and not self._named(path)):
            self.values[path] = None
        elif len(known) > 4 * MAX_LEVELS:
            self.values[path] = Counter(commonest(known, 2 * MAX_LEVELS))

    def _is_set(self, path: Path) -> bool:
        return declared_type(Field(path), self.types) == "set"

    def _named(self, path: Path) -> bool:
        return self.name_all or path in self.texts or declared_type(Field(path), self.types) == "category"

    def fields(self, asked: Sequence[str], day_first: bool | None = None) -> tuple[Field, ...]:
        return tuple(self._field(path, day_first) for path in in_order(self.values, asked))

    def _field(self, path: Path, day_first: bool | None) -> Field:
        """Strings are categories, unless they are numbers or times. So are ids that a float32 cannot hold."""
        declared, name = declared_type(Field(path), self.types), Field(path).name
        levels = tuple(sorted(commonest(self.values[path] or {})))
        if declared == "set":
            require(len(path) > 1 and not isinstance(path[-1], int), f"features.types: {name!r} is not a list.")
            return Field(path, member=True)
        if declared == "category":
            return Field(path, levels)
        given = [text for text in levels if text.lower() not in MISSING]
        if path not in self.texts or (self.quoted and not declared and all(map(is_number, given))):
            codes = len(levels) <= FEW and all(map(str.isdigit, levels))
            ids = codes and max(map(int, levels), default=0) >= _EXACT_IN_FLOAT32
            return Field(path, levels if ids and declared in (None, "enum") else None)
        if declared == "enum":
            return Field(path, levels, lenient=True)
        if _are_mixed_flags(given):
            return Field(path, lenient=bool(declared))
        amounts = list(filter(UNIT.search, given))
        if (declared or len(amounts) == len(given) > FEW) and (mark := _decimal_mark(amounts)):
            return Field(path, lenient=bool(declared), decimal=mark)
        if given and (is_time(given[0]) or is_time(given[len(given) // 2])) and _are_times(name, given, declared):
            return Field(path, lenient=bool(declared), dates=date_order(given, day_first, f"the feature {name!r}"))
        return Field(path, levels if not declared and _is_category(name, levels) else None, lenient=bool(declared))


def _may_be_codes(path: Path, values: pa.Array) -> bool:
    """pandas makes ids with gaps doubles."""
    exact = pa.types.is_decimal(values.type) or values.type in (pa.int32(), pa.int64(), pa.float64())
    return (
        exact
        and isinstance(path[-1], str)
        and len(values[:256].unique()) <= FEW + 2
        and len(values.unique()) <= FEW + 2
    )


def _are_mixed_flags(texts: Sequence[str]) -> bool:
    """Booleans in some rows, and 0 or 1 in others."""
    spelled = set(map(str.lower, texts))
    return spelled <= {"true", "false", "0", "1"} and {text.isdigit() for text in spelled} == {False, True}


def _decimal_mark(texts: Sequence[str]) -> str | None:
    """None unless these are amounts in one unit, which can be read in only one way."""
    if len({unit for text in texts for unit in UNIT.findall(text)}) != 1:
        return None
    readings = {}
    for mark in ".,":
        with suppress(ValueError):
            readings[mark] = [amount(text, mark) for text in texts]
    if len(readings) == 2 and any({*".,"}.isdisjoint(text) for text in texts):  # Beside $950, $1,234 is whole.
        return "," if any("." in text for text in texts) else "."
    return next(iter(readings)) if len(readings) == 1 else None


def is_time(text: str) -> bool:
    return instant(text, "day_first") is not None or instant(text, "month_first") is not None


def _are_times(name: str, texts: Sequence[str], declared: str | None) -> bool:
    odd = [text for text in texts if not is_time(text)]
    mostly = len(texts) - len(odd) > max(FEW, 0.8 * len(texts))
    if odd and mostly and not declared:
        raise InputError(f"the feature {name!r} holds times, but also {odd[0]!r}. {_SAY_WHICH}")
    return mostly or not odd


def date_order(
    texts: Collection[str], day_first: bool | None, what: str
) -> Literal["plain", "day_first", "month_first"]:
    """How dates such as 01/02/2025 are read: as the setting says, or else as the other dates show."""
    dates = [match for match in map(NUMERIC_DATE.match, texts) if match]
    if day_first is None and not dates:
        return "plain"
    if day_first is None:
        day_first, month_first = (any(int(date[group]) > 12 for date in dates) for group in (1, 2))
        require(
            day_first != month_first,
            f"{what} has dates such as {min(date.string for date in dates)!r}, in which the day "
            "may come first or second. Set logs.day_first to true or false.",
        )
    return "day_first" if day_first else "month_first"


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_like_a_number(text: str) -> bool:
    """With a unit, or with marks that may be read in more than one way."""
    return bool(_LIKE_A_NUMBER.fullmatch(UNIT.sub("", text).strip()))


def mostly_numbers(texts: Collection[str]) -> bool:
    return sum(map(is_like_a_number, texts)) > max(FEW, 0.8 * len(texts))


def _is_category(name: str, texts: Sequence[str]) -> bool:
    if nested := next(filter(_is_json, texts), None):
        raise InputError(
            f"the feature {name!r} is text that holds JSON, or is nested in only some rows, as in {nested!r:.60}. "
            "Parse it with from_json in logs.derive, or make it a category under features.types."
        )
    if not mostly_numbers(texts):
        return bool(texts)
    # As categories, their order would be lost without a word.
    odd = [text for text in texts if not is_number(text) and text.lower() not in MISSING]
    if odd and not any(re.fullmatch(r"0\d+", text) for text in odd):
        grouped = " In CSV, logs.decimal says how to read that." * bool(re.fullmatch(r"-?\d+[.,]\d{3}", odd[0]))
        raise InputError(f"the feature {name!r} holds numbers, but also {odd[0]!r}.{grouped} {_SAY_WHICH}")
    return bool(odd) or not any("." in text for text in texts)


def _is_json(text: str) -> bool:
    try:
        return text[0] in "[{" and bool(json.loads(text))
    except ValueError:
        return False
