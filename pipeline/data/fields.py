"""Which single values a nested column holds, and how each is stored as a float."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.core.feature_fit import MAX_ENUM_VALUES
from pipeline.data.values import NAN, Path, Table, Value, position
from pipeline.errors import InputError, require
from pipeline.schema import Field

MAX_FIELDS = 20_000
MAX_LEVELS = 20_000  # Rarer texts of a field are stored as unseen.
_EXACT_IN_FLOAT32 = 1 << 24
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)([.,]\d*)*|\.\d+)([eE][+-]?\d+)?")


def declared_type(field: Field, types: Mapping[str, str]) -> str | None:
    """Keys are names or globs, of a field or of anything that holds it."""
    names = [Field(field.path[:end]).name for end in range(len(field.path), 0, -1)]
    return next((types[key] for name in names for key in types if key == name or fnmatchcase(name, key)), None)


def leaves(table: Table, paths: Sequence[Path]) -> list[Path]:
    """Expand structs by their type, and lists and maps by what the logs hold."""
    done: set[Path] = set()
    roots = list(paths)
    while paths:
        values = {path: table.at(path) for path in paths}
        done.update(path for path, value in values.items() if not value.nested)
        paths = [(*path, key) for path, value in values.items() for key in _keys(table.frame, path, value)]
        require(len(done) + len(paths) <= MAX_FIELDS, f"the logs hold more than {MAX_FIELDS:,} features, the limit.")

    def place(path: Path) -> tuple[int, list[str | int]]:
        """In the order asked for, since a simulator's observations are matched by position."""
        return next(i for i, root in enumerate(roots) if path[: len(root)] == root), natural(Field(path).name)

    return sorted(done, key=place)


def natural(name: str) -> list[str | int]:
    """Sorts x2 before x10."""
    return [*(int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))), -1, name]


def _keys(frame: DataFrame, path: Path, value: Value) -> Sequence[str | int]:
    match value.type:
        case T.StructType():
            return value.type.names
        case T.ArrayType():
            return range(min(frame.agg(F.max(F.size(value.column))).collect()[0][0] or 0, MAX_FIELDS + 1))
        case T.MapType():
            keys = frame.select(F.explode(F.map_keys(value.column))).distinct().limit(MAX_FIELDS + 1)
            return [str(row[0]) for row in keys.collect()]
    require(value.type != T.BinaryType(), f"{Field(path).name!r} holds bytes, which cannot be a feature.")
    return ()


def survey(table: Table, paths: Sequence[Path], types: Mapping[str, str]) -> tuple[Field, ...]:
    """The fields under `paths`. Strings are categories, and so are ids that a float32 cannot hold."""
    values = {path: table.at(path) for path in leaves(table, paths)}
    declared = {path: declared_type(Field(path), types) for path in values}
    exact = T.IntegerType | T.LongType | T.DoubleType | T.DecimalType  # pandas makes ids with gaps doubles.
    wide = [path for path, value in values.items() if isinstance(value.type, exact) and isinstance(path[-1], str)]
    greatest = (F.max(F.nanvl(values[path].number(), F.lit(0.0))) for path in wide)
    largest = table.frame.agg(*greatest).collect()[0] if wide else []
    maybe_text = {path for path, most in zip(wide, largest, strict=True) if (most or 0) >= _EXACT_IN_FLOAT32}
    maybe_text |= {path for path, value in values.items() if isinstance(value.type, T.StringType)}
    texts = [p for p in values if declared[p] == "category" or (p in maybe_text and declared[p] in (None, "enum"))]
    found = levels(table.frame, [values[path].text() for path in texts])
    chosen = {
        path: tuple(names)
        for path, names in zip(texts, found, strict=True)
        if declared[path] or _is_category(Field(path).name, values[path], names)
    }
    lenient = {path for path, value in values.items() if declared[path] and isinstance(value.type, T.StringType)}
    return tuple(Field(path, chosen.get(path), path in lenient) for path in values)


def levels(frame: DataFrame, texts: Sequence[Column]) -> list[list[str]]:
    """The distinct values of each column, commonest first."""
    found: list[list[str]] = [[] for _ in texts]
    if texts:
        counts = (
            frame.select(F.posexplode(F.array(*texts)).alias("index", "text")).dropna().groupBy("index", "text").count()
        )
        rank = F.row_number().over(Window.partitionBy("index").orderBy(F.desc("count"), "text"))
        ranked = counts.select("index", rank.alias("rank"), "text").where(F.col("rank") <= MAX_LEVELS)
        for index, _, text in sorted(ranked.collect()):
            found[index].append(text)
    return found


def _is_category(name: str, value: Value, texts: list[str]) -> bool:
    if not isinstance(value.type, T.StringType):
        return len(texts) <= MAX_ENUM_VALUES and all(map(str.isdigit, texts))
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    if len(numbers) <= max(MAX_ENUM_VALUES, 0.8 * len(texts)):
        return bool(texts)
    # Mostly numbers, though typed as text. As categories, their order would be lost without a word.
    odd = [text for text in texts if not (_NUMBER.fullmatch(text) and "," not in text and text.count(".") < 2)]
    odd = [text for text in odd if text.lower() != "nan"]
    if odd and not any(re.fullmatch(r"0\d+", text) for text in odd):
        raise InputError(
            f"the feature {name!r} holds numbers, but also {odd[0]!r}. Say which it is, under features.types: "
            "category, or a numeric type such as continuous (which makes anything else missing)."
        )
    return bool(odd) or not any("." in text for text in numbers)


def stored(value: Value, field: Field) -> Column:
    number = value.number() if field.levels is None else position(value.text(), field.levels)
    return F.coalesce(number.cast("float"), F.lit(NAN).cast("float"))


def has_infinity(values: Column) -> Column:
    return F.array_contains(values, F.lit(float("inf")).cast("float")) | F.array_contains(
        values, F.lit(float("-inf")).cast("float")
    )
