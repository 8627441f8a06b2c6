"""Finding the log files and reading them into one frame."""

import glob
import re
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F

from pipeline.config.logs import Logs
from pipeline.data.csv_logs import headers, typed
from pipeline.data.spark import summary
from pipeline.data.values import column
from pipeline.errors import InputError, require

_FORMATS = {
    "parquet": "parquet",
    "pq": "parquet",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "csv": "csv",
    "tsv": "csv",
}


def log_files(logs: Logs) -> list[Path]:
    """As in Spark, names in a folder that start with `_` or `.` are not data."""
    found: set[Path] = set()
    for pattern in logs.path:
        matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        require(bool(matches), f"logs.path: there is nothing at {pattern}")
        for match in map(Path, matches):
            inside = (p for p in match.rglob("*") if not any(n[0] in "._" for n in p.relative_to(match).parts))
            found.update(inside if match.is_dir() else [match])
    files = sorted(p for p in found if p.is_file() and p.stat().st_size and p.name[0] != "." and p.name != "_SUCCESS")
    require(bool(files), f"the logs are empty: there is no file with content at {', '.join(logs.path)}")
    return files


def read_logs(spark: SparkSession, logs: Logs) -> DataFrame:
    """With the derived columns made, and not yet filtered."""
    groups: dict[tuple[str, Path | None], list[Path]] = {}
    for file in log_files(logs):
        groups.setdefault((logs.format or _format(file), _partition_root(file)), []).append(file)
    frames = []
    for (kind, root), files in groups.items():

        def reader(root: Path | None = root) -> DataFrameReader:
            return spark.read.options(mode="FAILFAST", **({"basePath": str(root)} if root else {}))

        if kind == "parquet":
            frames.append(_with_times(reader().parquet(*literal(files), mergeSchema=True), files[0]))
        elif kind == "json":
            # Only a failure in reading, not one in inferring the schema, names the file and the line.
            schema = reader().json(literal(files), mode="DROPMALFORMED").schema
            require(bool(schema.names), f"cannot read {files[0]}: no line of it is a JSON object with fields.")
            frames.append(reader().schema(schema).json(literal(files)))
        else:
            # Spark reads cells by position, so files with different headers are read apart.
            pieces = [reader().csv(literal(alike), **header.options) for header, alike in headers(files).items()]
            frames.append(
                typed(
                    _union([p.toDF(*map(str.strip, p.columns)) for p in pieces]), keep_as_text={logs.episode, logs.id}
                )
            )
    frame = _union(frames)
    for name, expression in logs.derive.items():
        try:
            frame = frame.withColumn(name, F.expr(expression))
        except AnalysisException as error:
            raise InputError(f"logs.derive.{name}: {summary(error)}") from None
    # Text is slow to parse, and is scanned several times.
    return frame if all(kind == "parquet" for kind, _ in groups) else frame.persist()


def filtered(frame: DataFrame, logs: Logs) -> DataFrame:
    try:
        return frame.where(logs.where) if logs.where else frame
    except AnalysisException as error:
        raise InputError(f"logs.where: {summary(error)}") from None


def _format(file: Path) -> str:
    suffix = re.sub(r"\.(gz|bz2)$", "", file.name.lower()).rpartition(".")[2]
    require(
        suffix in _FORMATS,
        f"cannot tell the format of {file} from its name. If it is a log, set logs.format to parquet, "
        "json or csv. If it is not, leave it out with a glob in logs.path, such as logs/*.csv.",
    )
    return _FORMATS[suffix]


def _partition_root(file: Path) -> Path | None:
    """The folder above `key=value` folders, whose keys become columns."""
    root = next(folder for folder in file.parents if "=" not in folder.name)
    return None if root == file.parent else root


def literal(files: list[Path]) -> list[str]:
    return ["file://" + re.sub(r"([\\\[\]{}*?])", r"\\\1", str(file)) for file in files]


def _union(frames: list[DataFrame]) -> DataFrame:
    try:
        return reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), frames)
    except AnalysisException as error:
        raise InputError(f"the log files disagree on a column's type: {summary(error)}") from None


def _with_times(frame: DataFrame, example: Path) -> DataFrame:
    """Spark reads the nanosecond timestamps that pandas writes as plain integers."""
    for field in pq.read_schema(example):
        if pa.types.is_timestamp(field.type) and (field.name, "bigint") in frame.dtypes:
            micros = F.call_function("div", column(field.name), F.lit(1000))
            frame = frame.withColumn(field.name, F.timestamp_micros(micros))
    return frame
