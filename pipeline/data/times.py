"""Columns of times, however they are spelled, as microseconds since 1970 in UTC."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.data.fields import date_order
from pipeline.data.values import Value
from pipeline.errors import require
from pipeline.serving.values import NUMERIC_DATE, instant

_ISO = r"^\s*\d{4}-\d\d?-\d\d?"


def order_of(frame: DataFrame, value: Value, day_first: bool | None) -> tuple[Column, bool]:
    """A number to sort by, and whether it is a time."""
    if isinstance(value.type, T.IntegralType):
        return value.column.cast("long"), False
    if isinstance(value.type, T.NumericType):
        return value.number(), False
    if not isinstance(value.type, T.StringType):
        return F.unix_micros(value.column.try_cast("timestamp")), True
    found = _Spellings.of(frame, value.text())
    if 2 * found.numbers >= found.present:
        return value.text().try_cast("long" if found.whole == found.numbers else "double"), False
    return found.parsed(value.text(), day_first, "logs.order"), True


def time_of(frame: DataFrame, value: Value, day_first: bool | None, key: str) -> Column:
    """Null where the value is no time."""
    if isinstance(value.type, T.NumericType):
        low, high = frame.agg(F.min(value.number()), F.max(value.number())).collect()[0]
        require(
            not (low and 20_000 < low <= high < 80_000),
            f"{key} holds numbers such as {low}, which may be a spreadsheet's days or seconds since 1970. Make a time "
            "of it in logs.derive: timestamp_seconds(x), or for days timestamp_seconds((x - 25569) * 86400).",
        )
        return _from_number(value)
    if not isinstance(value.type, T.StringType):
        return F.unix_micros(value.column.try_cast("timestamp"))
    found = _Spellings.of(frame, value.text())
    parsed = found.parsed(value.text(), day_first, key)
    return F.coalesce(parsed, _from_number(value)) if found.numbers else parsed


def _from_number(value: Value) -> Column:
    """A day such as 20250131, or else seconds, milli-, micro- or nanoseconds by its size."""
    number, whole = value.number(), value.text().try_cast("long")
    day = F.when(whole.between(19_700_101, 21_001_231), F.try_to_timestamp(whole.cast("string"), F.lit("yyyyMMdd")))
    size = F.abs(number)
    micros = F.when(size < 1e11, number * 1e6).when(size < 1e14, number * 1e3).when(size < 1e17, number)
    return F.coalesce(F.unix_micros(day), F.round(micros.otherwise(number / 1e3)).try_cast("long"))


class _Spellings(NamedTuple):
    present: int
    whole: int
    numbers: int
    iso: int
    telling: list[str]  # Of the dates such as 31/01/2025, those with the greatest first and second numbers.

    @classmethod
    def of(cls, frame: DataFrame, text: Column) -> "_Spellings":
        def greatest(group: int) -> Column:
            return F.max_by(text, F.regexp_extract(text, f"^{NUMERIC_DATE.pattern}", group).try_cast("int"))

        counts = map(F.count, (text, text.try_cast("long"), text.try_cast("double"), _iso(text)))
        return cls(*frame.agg(*counts, F.array_compact(F.array(greatest(1), greatest(2)))).collect()[0])

    def parsed(self, text: Column, day_first: bool | None, key: str) -> Column:
        if self.iso + self.numbers == self.present:
            return _iso(text)
        order = date_order(self.telling, day_first, key)

        def parse(texts: pd.Series) -> pd.Series:
            found = {text: instant(text, order) for text in texts.dropna().unique()}
            return texts.map(found).astype(float)

        in_batches: Callable[[Column], Column] = F.pandas_udf(parse, "double")  # type: ignore[call-overload]
        return F.coalesce(_iso(text), F.round(in_batches(F.when(_iso(text).isNull(), text)) * 1e6).cast("long"))


def _iso(text: Column) -> Column:
    return F.unix_micros(F.when(text.rlike(_ISO), text.try_cast("timestamp")))
