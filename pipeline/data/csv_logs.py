"""CSV cells are text. This gives each column the type that all of its cells have.

Spark's own inference would strip an id's leading zeros, and knows neither decimal commas nor JSON in cells.
"""

from enum import IntFlag, auto
from pathlib import Path
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from pipeline.data.values import column
from pipeline.text_files import open_text, separator


class Header(NamedTuple):
    line: str

    @property
    def options(self) -> dict[str, Any]:
        return {
            "header": True,
            "sep": separator(self.line),
            "escape": '"',
            "multiLine": True,
            "ignoreLeadingWhiteSpace": True,
            "ignoreTrailingWhiteSpace": True,
        }


def headers(files: list[Path]) -> dict[Header, list[Path]]:
    alike: dict[Header, list[Path]] = {}
    for path in files:
        with open_text(path) as file:
            alike.setdefault(Header(file.readline(1 << 24).strip()), []).append(path)
    return alike


class Cell(IntFlag):
    INTEGER = auto()
    DECIMAL = auto()
    GROUPED = auto()  # 1,234: a decimal comma, or a thousands separator.
    COMMA = auto()
    MISSING = auto()
    BOOLEAN = auto()
    JSON = auto()
    TEXT = auto()


_PATTERNS = {  # The first that matches counts.
    Cell.DECIMAL: r"^[+-]?((0|[1-9]\d*)?\.\d+([eE][+-]?\d+)?|(0|[1-9]\d*)\.|[1-9][eE][+-]\d+|(?i)inf(inity)?)$",
    Cell.INTEGER: r"^[+-]?(0|[1-9]\d{0,17}|[1-8]\d{18})$",
    Cell.GROUPED: r"^[+-]?[1-9]\d{0,2},\d{3}$",
    Cell.COMMA: r"^[+-]?(0|[1-9]\d*),\d+([eE][+-]?\d+)?$",
    Cell.MISSING: r"(?i)^(|#?n/?a|nan|null|none|<na>)$",
    Cell.BOOLEAN: r"(?i)^(true|false)$",
    Cell.JSON: r"(?s)^(\[.*\]|\{.*\})$",
}


def typed(frame: DataFrame, keep_as_text: set[str | None]) -> DataFrame:
    frame = frame.where(F.coalesce(*map(column, frame.columns)).isNotNull())  # Spreadsheets save empty rows.
    cells = frame.select(F.posexplode(F.array(*map(column, frame.columns))).alias("index", "cell"))
    cell = F.col("cell")
    kind = F.coalesce(*(F.when(cell.rlike(p), int(k)) for k, p in _PATTERNS.items()), F.lit(int(Cell.TEXT)))
    found = dict(map(tuple, cells.where(cell.isNotNull()).groupBy("index").agg(F.bit_or(kind)).collect()))
    kept = {name.casefold() for name in keep_as_text if name}
    return frame.select(
        [
            column(name) if name.casefold() in kept else _convert(frame, name, Cell(found.get(index, 0))).alias(name)
            for index, name in enumerate(frame.columns)
        ]
    )


def _convert(frame: DataFrame, name: str, found: Cell) -> Column:
    text, kinds = column(name), found & ~Cell.MISSING
    if kinds == Cell.INTEGER:
        return text.try_cast("long")
    if kinds == Cell.BOOLEAN:
        return text.try_cast("boolean")
    if kinds and kinds in Cell.INTEGER | Cell.DECIMAL:
        return text.try_cast("double")
    if Cell.COMMA in kinds and kinds in Cell.INTEGER | Cell.COMMA | Cell.GROUPED:
        return F.translate(text, ",", ".").try_cast("double")
    if kinds == Cell.JSON:
        return _parsed(frame, text)
    return text


def _parsed(frame: DataFrame, text: Column) -> Column:
    """Cells that hold JSON, with the type that Spark's JSON reader gives them; else the text itself."""
    spark, line = frame.sparkSession, F.concat(F.lit('{"cell":'), text, F.lit("}"))
    lines: Any = frame.where(text.rlike(r"^[\[{]")).select(line)._jdf
    jvm: Any = spark._jvm  # PySpark offers this reader only for Python RDDs, which are slow.
    schema = DataFrame(spark._jsparkSession.read().json(getattr(lines, "as")(jvm.Encoders.STRING())), spark).schema
    return F.from_json(line, schema)["cell"] if schema.names == ["cell"] else text
