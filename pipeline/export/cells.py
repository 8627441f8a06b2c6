"""CSV cells are text. This finds the type that all of a column's cells have, for logs and requests alike.

Spark's and Arrow's own inference would strip an id's leading zeros, and know neither decimal commas nor JSON.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntFlag, auto
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import require
from pipeline.serving.values import fold
from pipeline.text_files import Style, csv_rows


class Cell(IntFlag):
    POINT = auto()  # A number whose decimal mark is a point.
    COMMA = auto()
    POINT_OR_GROUP = auto()  # 1.234
    COMMA_OR_GROUP = auto()  # 1,234
    SPACED = auto()  # 1 234
    INTEGER = auto()
    MISSING = auto()
    BOOLEAN = auto()
    JSON = auto()
    TEXT = auto()


_SIGN, _LEAD, _SPACE = r"[+\-\x{2212}]?", r"[1-9]\d{0,2}", r"[\x{a0}\x{202f}'\x{2019}]"
_POWER = r"([eE][+-]?\d+)?"


def _number(mark: str, group: str) -> str:
    grouped = rf"{_LEAD}(({group}|{_SPACE}| )\d{{3}})+{mark}\d+|{_LEAD}({group}\d{{3}}){{2,}}"
    return rf"(0|[1-9]\d*){mark}\d+{_POWER}|{grouped}"


_PATTERNS = {  # The first that matches counts.
    Cell.POINT_OR_GROUP: rf"{_SIGN}{_LEAD}\.\d{{3}}",
    Cell.POINT: rf"{_SIGN}({_number('[.]', ',')}|\.\d+{_POWER}|(0|[1-9]\d*)\.|[1-9][eE][+-]\d+|(?i:inf(inity)?))",
    Cell.INTEGER: rf"{_SIGN}(0|[1-9]\d{{0,17}}|[1-8]\d{{18}})",
    Cell.COMMA_OR_GROUP: rf"{_SIGN}{_LEAD},\d{{3}}",
    Cell.COMMA: rf"{_SIGN}({_number(',', '[.]')})",
    Cell.SPACED: rf"{_SIGN}{_LEAD}({_SPACE}\d{{3}})+",
    Cell.MISSING: r"(?i:#?n/?a|nan|null|none|<na>)",
    Cell.BOOLEAN: r"(?i:true|false)",
    Cell.JSON: r"(?s:\[.*\]|\{.*\})",
}
_WHOLE = Cell.INTEGER | Cell.SPACED
_GROUPED = _WHOLE | Cell.POINT_OR_GROUP | Cell.COMMA_OR_GROUP
_BLOCK_CELLS = 1 << 18


def blocks(url: str, style: Style) -> Iterator[dict[str, pa.Array]]:
    """Some rows at a time, by column, trimmed, and null where empty. A file with only a header gives one block."""
    rows = csv_rows(url, style)
    header = next(rows, [])
    for name, count in Counter(map(fold, header)).items():
        require(
            count == 1, f"cannot read {url}: two columns are named {name!r}. If that is no header, set header_line."
        )
    yield {name: pa.array([], pa.string()) for name in header}
    first, width = True, max(1, len(header))
    # In one flat list: Python's collector would keep going through a list for each row.
    while block := list(chain.from_iterable(islice(rows, max(16, _BLOCK_CELLS // width)))):
        trimmed = pc.utf8_trim_whitespace(pa.array(block, pa.string()))
        empty = np.asarray(pc.binary_length(trimmed)) == 0
        columns = [trimmed.take(pa.array(at, mask=empty[at])) for at in np.arange(len(block)).reshape(-1, width).T]
        start, first = int(first and _begin_with_units(columns)), False
        yield {name: cells[start:] for name, cells in zip(header, columns, strict=True)}


def _begin_with_units(columns: list[pa.Array]) -> bool:
    """A row of units has words above columns of numbers, and nothing else."""
    filled = [cells for cells in columns if cells[0].is_valid]
    return len(filled) > 1 and all(kinds(cells[:1]) == Cell.TEXT and _is_numeric(kinds(cells[1:])) for cells in filled)


def _is_numeric(cells: Cell) -> bool:
    return bool(cells & ~Cell.MISSING) and cells in _GROUPED | Cell.POINT | Cell.COMMA | Cell.MISSING


def kinds(cells: pa.Array) -> Cell:
    found, left = Cell(0), cells.drop_null()
    for kind, pattern in _PATTERNS.items():
        if len(left) and pc.any(matches := pc.match_substring_regex(left, f"^(?:{pattern})$")).as_py():
            found, left = found | kind, left.filter(pc.invert(matches))
    return found | Cell.TEXT if len(left) else found


def readings(found: Mapping[str, Cell], decimal: str | None) -> dict[str, str]:
    """For each column: whole, boolean, json, text, or its decimal mark. An ambiguous column stays text."""
    found = {name: cells & ~Cell.MISSING for name, cells in found.items()}
    numeric = {name: cells for name, cells in found.items() if _is_numeric(cells)}
    marks = {mark for cells in numeric.values() for mark in _marks(cells)}

    def reading(name: str, cells: Cell) -> str:
        if name not in numeric:
            return {Cell.BOOLEAN: "boolean", Cell.JSON: "json"}.get(cells, "text")
        if cells in _WHOLE:
            return "whole"
        # 1,234 is read as its column's other cells say, or else the setting, or else the other columns.
        possible = _marks(cells) or ({decimal} if decimal else marks)
        if not possible and Cell.COMMA_OR_GROUP not in cells:
            return "."
        return next(iter(possible)) if len(possible) == 1 else "text"

    return {name: reading(name, cells) for name, cells in found.items()}


def _marks(cells: Cell) -> set[str]:
    return {mark for mark, kind in ((".", Cell.POINT), (",", Cell.COMMA)) if kind in cells}


def arrow_type(reading: str) -> pa.DataType:
    return {"whole": pa.int64(), "boolean": pa.bool_(), ".": pa.float64(), ",": pa.float64()}.get(reading, pa.string())


def plain(cells: pa.Array, reading: str) -> pa.Array:
    """Still text, but spelled as any parser takes it."""
    if reading == "text":
        return cells
    cells = pc.if_else(pc.match_substring_regex(cells, f"^{_PATTERNS[Cell.MISSING]}$"), None, cells)
    if reading in ("boolean", "json"):
        return cells
    cells = pc.replace_substring_regex(cells, rf"^\+|{_SPACE}| |{'[.]' if reading == ',' else ','}", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")


def typed(cells: pa.Array, reading: str) -> pa.Array:
    if reading in ("whole", "."):
        try:
            return cells.cast(arrow_type(reading))
        except pa.ArrowInvalid:
            pass  # Some cell needs respelling, which is slower.
    return plain(cells, reading).cast(arrow_type(reading))
