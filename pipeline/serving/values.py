"""Names, numbers and times, however they are spelled. Preprocessing reads the logs with these same functions."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

Array = NDArray[Any]
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
NUMERIC_DATE = re.compile(r"(\d\d?)(?:/|-(?=\d\d?-\d{4}))(\d\d?)[/-](?:\d{4}|\d\d)\b")  # Either may be the day.
UNIT = re.compile("[%$€£¥₹]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = re.compile(
    rf"(?i)\d{{4}}([-/.])\d\d?\1\d\d?(\b|T)|\d\d?\.\d\d?\.\d{{4}}\b"
    rf"|([a-z]+,? )?(\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})\b"
)


class RequestError(ValueError):
    pass


@lru_cache(1 << 16)
def fold(name: str) -> str:
    """A column's name, whatever its letter case and the spaces around it."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def text(value: Any) -> str | None:
    """A name or a category, spelled one way."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\xa0", " ").strip() or None
    if is_absent(value):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else _shortest(float(value))
    if isinstance(value, Decimal) and value == value.to_integral():
        return str(int(value))
    return str(value)


def _shortest(value: float) -> str:
    """A float32 0.1 reaches Python as 0.10000000149011612."""
    single = np.float32(value) if abs(value) < 3e38 else np.float32(0)
    return str(single if float(single) == value else value)


def code_of(value: Any, codes: Mapping[str | None, int]) -> float:
    """-1 for a name that is not known. A CSV cell may spell a number or a boolean as 3.0 or True."""
    if (name := text(value)) is None:
        return math.nan
    if name not in codes and re.fullmatch(r"(?i)true|false|-?\d+\.0+", name):
        name = name.lower().partition(".")[0]
    return codes.get(name, -1)


def is_absent(value: Any) -> bool:
    return (
        value is None
        or type(value).__name__ in ("NAType", "NaTType")
        or (isinstance(value, float | np.floating) and math.isnan(value))
    )


def number(value: Any, field: Mapping[str, Any]) -> float:
    """NaN if it is missing. Times are in seconds."""
    try:
        if isinstance(value, str):
            word = value.strip().lower()
            if word in MISSING or word in ("true", "false"):
                return math.nan if word in MISSING else float(word == "true")
            if field.get("decimal") and UNIT.search(word):
                return amount(word, field["decimal"])
            moment = instant(value.strip(), field.get("dates"))
            if moment is None and field.get("dates"):
                raise ValueError  # A number here could be a spreadsheet's days as well as seconds.
            return float(word) if moment is None else moment
        if is_absent(value):
            return math.nan
        if isinstance(value, date):
            return _seconds(value if isinstance(value, datetime) else datetime(value.year, value.month, value.day))
        return float(value)
    except (TypeError, ValueError, OverflowError):
        if field["lenient"]:
            return math.nan
        wanted = "a time such as 2025-01-31T12:00:00Z" if field.get("dates") else "a number"
        unsettled = field.get("dates") == "plain" and NUMERIC_DATE.match(str(value))
        doubt = ", in which the day may come first or second" if unsettled else ""
        name = ".".join(map(str, field["path"]))
        raise RequestError(f"the feature {name!r} must be {wanted}, not {value!r:.80}{doubt}") from None


def amount(spelled: str, mark: str) -> float:
    """Such as $1,234.56 or 45,3 %, where `mark` is the decimal mark. A percentage is in hundredths."""
    bare, group = "".join(UNIT.sub("", spelled).split()).replace("\u2212", "-"), "." if mark == "," else ","
    if not re.fullmatch(rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d+)?", bare):
        raise ValueError(spelled)
    return float(bare.replace(group, "").replace(",", ".")) / (100 if "%" in spelled else 1)


def instant(spelled: str, order: str | None) -> float | None:
    """Seconds since 1970, in UTC unless it gives a zone. None if it is no time, or if `order` cannot settle it."""
    numeric = NUMERIC_DATE.match(spelled)
    if not (numeric or _OTHER_DATE.match(spelled)):
        return None
    with suppress(ValueError):
        return _seconds(datetime.fromisoformat(spelled))
    day_first = not spelled[:4].isdigit()
    if numeric:
        first, second = map(int, numeric.groups())
        if order not in ("day_first", "month_first") and first != second and max(first, second) <= 12:
            return None
        day_first = order == "day_first" or (order != "month_first" and first > 12)
        if (second if day_first else first) > 12:  # dateutil would swap them.
            return None
    try:
        # It reads UTC+2 as POSIX does, two hours behind.
        return _seconds(parser.parse(re.sub(r"(UTC|GMT)(?=[+-])", "", spelled), dayfirst=day_first, tzinfos=_offset))
    except (ValueError, OverflowError):
        return None


def _offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} names several zones")
    return offset


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def unquoted(cell: str) -> Any:
    """JSON, or the Python spelling that pandas writes to CSV."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError):
            continue
    return cell
