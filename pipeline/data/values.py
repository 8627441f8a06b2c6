"""Values within a log row, at any depth, as Spark expressions. Names never pass through SQL text."""

import json
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.data.arrays import Path
from pipeline.data.batches import FILE
from pipeline.errors import InputError, suggestion
from pipeline.serving.values import fold

# What a night adds to the logs' own columns.
TIME, TARGET, CONTINUED, CUT = "__time", "__target", "__continued", "__cut"


def column(name: str) -> Column:
    return F.col("`" + name.replace("`", "``") + "`")


def literal(value: object, kind: str) -> Column:
    return F.from_json(F.lit(json.dumps(value)), kind)  # One call to the JVM, however large.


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
            child = Value(self.column.getField(key), kind.fields[kind.names.index(key)].dataType)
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

    def number_or(self, missing: float) -> Column:
        """Infinite, and so refused, where the value is there but is neither a number nor a word such as yes."""
        number = F.nanvl(self.number(), F.lit(missing))
        if isinstance(self.type, T.StringType):
            flag = self.flag().cast("double")
            return F.when(self.text().isNull(), missing).otherwise(F.coalesce(number, flag, F.lit(float("inf"))))
        return F.coalesce(number, F.lit(missing))

    def flag(self) -> Column:
        """False where it is missing, and null where it is neither true nor false."""
        return F.when(self.text().isNull(), False).otherwise(self.text().try_cast("boolean"))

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
        added = (FILE, TIME, TARGET, CONTINUED, CUT)
        self.types = {field.name: field.dataType for field in frame.schema if field.name not in added}
        self._spelled = {fold(name): name for name in self.types}

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._spelled

    def at(self, path: Path) -> Value:
        return Value(column(str(path[0])), self.types[str(path[0])]).at(path[1:])

    def find(self, name: str, key: str) -> Path:
        """A column, whatever its letter case, or a dotted path into one. `key` is the setting that asks."""
        if name in self:
            return (self._spelled[fold(name)],)
        head, *rest = name.split(".")
        if head in self and self.at(path := self.find(head, key)).nested:
            for step in rest:
                kind = self.at(path).type
                if isinstance(kind, T.StructType) and step not in kind.names:
                    raise InputError(f"{key}: {name!r} is not in the logs. {suggestion(step, kind.names)}")
                path += (int(step) if isinstance(kind, T.ArrayType) and step.isdigit() else step,)
            return path
        raise InputError(f"{key}: the logs have no column {name!r}. {suggestion(name, self.types)}")

    def find_all(self, names: Sequence[str], key: str, taken: Collection[str]) -> list[Path]:
        """Names or globs. A glob leaves out the columns `taken`, which are folded."""
        paths: list[Path] = []
        for name in names:
            if name in self or not set("*?[") & set(name):
                paths.append(self.find(name, key))
                continue
            matches = [(c,) for f, c in self._spelled.items() if fnmatchcase(f, fold(name)) and f not in taken]
            if not matches:
                raise InputError(f"{key}: no column matches {name!r}. {suggestion(name, self.types)}")
            paths += matches
        return list(dict.fromkeys(paths))

    def scalar(self, name: str, key: str) -> Value:
        value = self.at(self.find(name, key))
        if value.nested:
            raise InputError(f"{key}: {name!r} must hold single values, but holds {value.type.simpleString():.80}.")
        return value

    def bundle(self, paths: Sequence[Path]) -> Column:
        """A struct of what lies at `paths`, for `arrays.unbundled`."""
        members = [self.at(p).column.alias(f"__{i}") if p[1:] else column(str(p[0])) for i, p in enumerate(paths)]
        return F.struct(*members or [F.lit(None).cast("boolean")])  # Arrow takes no empty struct.
