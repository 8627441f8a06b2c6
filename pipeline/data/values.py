"""Values within a log row, at any depth, as Spark expressions. Names never pass through SQL text."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.errors import InputError, suggestion

Path = tuple[str | int, ...]
NAN = float("nan")


def column(name: str) -> Column:
    return F.col("`" + name.replace("`", "``") + "`")


class Value(NamedTuple):
    column: Column
    type: T.DataType

    @property
    def nested(self) -> bool:
        return isinstance(self.type, T.StructType | T.MapType | T.ArrayType)

    def at(self, path: Path) -> "Value":
        """What lies at `path`, or null if nothing can."""
        if not path:
            return self
        key, kind = path[0], self.type
        if isinstance(kind, T.StructType) and isinstance(key, str) and key in kind.names:
            child = Value(self.column.getField(key), kind[key].dataType)
        elif isinstance(kind, T.MapType):
            child = Value(F.try_element_at(self.column, F.lit(key).try_cast(kind.keyType)), kind.valueType)
        elif isinstance(kind, T.ArrayType) and isinstance(key, int):
            child = Value(F.get(self.column, key), kind.elementType)
        else:
            return Value(F.lit(None).cast("string"), T.StringType())
        return child.at(path[1:])

    def number(self) -> Column:
        """As a double, or null. Times are in seconds."""
        if isinstance(self.type, T.DateType | T.TimestampNTZType):
            return self.column.cast("timestamp").cast("double")
        return self.column.try_cast("double")

    def text(self) -> Column:
        """As a name or an id. Whole numbers have no ".0", since pandas adds one to columns with gaps."""
        if isinstance(self.type, T.FractionalType):
            whole = self.column.try_cast("long")
            spelled = F.when(whole == self.column, whole.cast("string")).otherwise(self.column.cast("string"))
            return F.when(~F.isnan(self.column), spelled)
        return F.nullif(self.column.cast("string"), F.lit(""))


class Table:
    """A frame whose values are reached by path, or by the names that a config gives."""

    def __init__(self, frame: DataFrame) -> None:
        self.frame = frame
        self.types = {field.name: field.dataType for field in frame.schema}

    def at(self, path: Path) -> Value:
        return Value(column(str(path[0])), self.types[str(path[0])]).at(path[1:])

    def find(self, name: str, key: str) -> Path:
        """A column, whatever its letter case, or a dotted path into one. `key` is the setting that asks."""
        for spelling in (name, *(other for other in self.types if other.casefold() == name.strip().casefold())):
            if spelling in self.types:
                return (spelling,)
        head, *rest = name.split(".")
        if head in self.types and self.at((head,)).nested:
            path: Path = (head,)
            for step in rest:
                kind = self.at(path).type
                if isinstance(kind, T.StructType) and step not in kind.names:
                    raise InputError(f"{key}: {name!r} is not in the logs. {suggestion(step, kind.names)}")
                path += (int(step) if isinstance(kind, T.ArrayType) and step.isdigit() else step,)
            return path
        raise InputError(f"{key}: the logs have no column {name!r}. {suggestion(name, self.types)}")

    def scalar(self, name: str, key: str) -> Value:
        value = self.at(self.find(name, key))
        if value.nested:
            raise InputError(f"{key}: {name!r} must hold single values, but holds {value.type.simpleString():.80}.")
        return value


def position(text: Column, names: Sequence[str]) -> Column:
    """The index of `text` in `names`: -1 if it is not there, and null if it is null."""
    return F.array_position(strings(names), text) - 1


def strings(names: Sequence[str]) -> Column:
    return F.from_json(F.lit(json.dumps(list(names))), "array<string>")  # One call to the JVM, however many.


def padded(values: Column, length: int, filler: float) -> Column:
    """A float array of exactly `length`: Petastorm cannot read ragged or null lists."""
    fill = F.array_repeat(F.lit(filler).cast("float"), length)
    return F.coalesce(F.slice(F.concat(values, fill), 1, length), fill)


def first_reason(checks: dict[str, Column]) -> Column:
    """The first reason whose condition holds, or null."""
    return F.coalesce(*(F.when(condition, F.lit(reason)) for reason, condition in checks.items()))
