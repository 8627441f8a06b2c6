"""Files, a table or a query, as one frame.

Spark reads Parquet on a file system by itself. Anything else is fetched by its executors through fsspec, so
that every store and every compression is reached in one way, with no connector to install.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import StorageLevel
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from pipeline.config import Config
from pipeline.config.logs import Source
from pipeline.data import batches
from pipeline.data.batches import FILE, LINE, partition_values
from pipeline.data.dialects import adapted
from pipeline.data.files import File
from pipeline.data.frames import allow_for_width, limit_batches, over_files
from pipeline.data.launch import Launch
from pipeline.data.limits import MAX_DEPTH
from pipeline.data.spark import spark_session, summary
from pipeline.data.values import Value, column
from pipeline.errors import InputError, require
from pipeline.export import cells
from pipeline.locations import locate
from pipeline.serving.values import fold
from pipeline.text_files import Style, format_of, reading

_TASK_BYTES = 32 << 20
_DAMAGED = "__damaged"


def read_source(
    spark: SparkSession, source: Source, files: Sequence[File], key: str = "logs", ids: Collection[str | None] = ()
) -> DataFrame:
    """`key` is the setting that holds `source`. In CSV, the columns `ids` stay text."""
    if not source.path:
        return _tidy(_from_catalog(spark, source, key)).withColumn(FILE, F.lit(key))
    style = style_of(source, key)
    groups: dict[str, list[File]] = {}
    for file in files:
        kind = source.format or format_of(file.url)
        require(
            kind is not None,
            f"cannot tell the format of {file.url} from its name. If it is a log, set {key}.format to parquet, "
            f"json, csv or dsjson. If it is not, leave it out with a glob in {key}.path, such as logs/*.csv.",
        )
        groups.setdefault(str(kind), []).append(file)
    frames = []
    for kind, alike in groups.items():
        if kind == "parquet":
            frames.append(read_parquet(spark, [file.url for file in alike]))
        else:
            frame = _csv(spark, alike, style, ids) if kind == "csv" else _json(spark, alike, style, kind == "dsjson")
            frames.append(frame)
    return adapted(_union(frames), "dsjson" in groups).drop(LINE)


def style_of(source: Source, key: str) -> Style:
    remedy = f"Set {key}.encoding, for example to cp1252 or utf-16."
    return Style(source.encoding, source.separator, source.header_line, source.decimal, remedy)


def derived(frame: DataFrame, expressions: Mapping[str, str], key: str = "logs") -> DataFrame:
    for name, expression in expressions.items():
        try:
            frame = frame.withColumn(name, F.expr(expression))
        except AnalysisException as error:
            raise InputError(f"{key}.derive.{name}: {summary(error)}") from None
    return frame


def filtered(frame: DataFrame, source: Source, key: str = "logs") -> DataFrame:
    try:
        return frame.where(source.where) if source.where else frame
    except AnalysisException as error:
        raise InputError(f"{key}.where: {summary(error)}") from None


def mentioned(expression: str) -> set[str]:
    """Every word of some SQL that could be a column's name."""
    return {
        fold(quoted.replace("``", "`") or word) for quoted, word in re.findall(r"`((?:[^`]|``)+)`|(\w+)", expression)
    }


def made_from(names: Iterable[str | None], expressions: Mapping[str, str]) -> set[str]:
    """These columns, and those that they are derived from, folded."""
    found = {fold(name) for name in names if name}
    for name, expression in reversed(list(expressions.items())):
        if fold(name) in found:
            found |= mentioned(expression)
    return found


def digest(config: Config, key: str) -> tuple[int, str]:
    """The rows of a table or a query, and a sum of their hashes: only reading tells whether it has changed."""
    with spark_session(Launch.of(config)) as spark:
        frame = _from_catalog(spark, config.logs.sources[key], key)
        each = F.xxhash64(F.to_json(F.struct("*"))).cast("decimal(38,0)")
        rows, total = frame.select(each.alias("hash")).agg(F.count("*"), F.sum("hash")).collect()[0]
    return rows, str(total)


def _from_catalog(spark: SparkSession, source: Source, key: str) -> DataFrame:
    try:
        frame = spark.table(source.table) if source.table else spark.sql(str(source.query))
    except AnalysisException as error:
        raise InputError(f"{key}.{'table' if source.table else 'query'}: {summary(error)}") from None
    allow_for_width(spark, frame.schema)
    return frame


def _fetched(
    spark: SparkSession, urls: Sequence[str], read: Callable[[str], Iterable[Mapping[str, Any]]], own: T.StructType
) -> DataFrame:
    """`read` gives a file's blocks, with some of the columns `own`."""
    known = set(map(fold, own.names))
    keys = {fold(key): key for url in urls for key in partition_values(url) if fold(key) not in known}
    schema = T.StructType([*own, *(T.StructField(key, T.StringType()) for key in (*keys.values(), FILE))])
    allow_for_width(spark, own)
    arrow = to_arrow_schema(schema.add(LINE, T.LongType()))
    return over_files(spark, urls, lambda url: batches.placed(url, read(url), arrow), schema)


def _spread(frame: DataFrame, files: Sequence[File]) -> DataFrame:
    """One task reads a whole text file, but many can parse it."""
    tasks = sum(file.size for file in files) // _TASK_BYTES
    if tasks <= 2 * len(files):
        return frame
    # By a key, since Spark would sort the rows before dealing them out in turn.
    return frame.repartition(tasks, FILE, LINE).persist(StorageLevel.DISK_ONLY)


def _csv(spark: SparkSession, files: Sequence[File], style: Style, ids: Collection[str | None]) -> DataFrame:
    urls = [file.url for file in files]

    def survey(url: str) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([pa.array([json.dumps(batches.csv_kinds(url, style))])], ["kinds"])

    found: dict[str, cells.Cell] = {}
    names: dict[str, str] = {}
    for (kinds,) in over_files(spark, urls, survey, "kinds string").collect():
        for name, kind in json.loads(kinds).items():
            names.setdefault(fold(name), name)
            found[fold(name)] = found.get(fold(name), cells.Cell(0)) | kind
    readings = cells.readings(found | {fold(name): cells.Cell.TEXT for name in ids if name}, style.decimal)
    schema = from_arrow_schema(pa.schema([(names[name], cells.arrow_type(readings[name])) for name in names]))
    frame = _fetched(spark, urls, partial(batches.csv_blocks, style=style, readings=readings), schema)
    nested = [names[name] for name in names if readings[name] == "json"]
    frame = _spread(frame, files) if nested else frame
    frame = frame if frame.is_cached else frame.persist()  # Text is slow to parse, and is scanned several times.
    return frame.withColumns({name: _parsed(frame, column(name)) for name in nested}) if nested else frame


def _parsed(frame: DataFrame, text: Column) -> Column:
    """Cells that hold JSON, with the type that Spark's JSON reader gives them; else the text itself."""
    line = F.concat(F.lit('{"cell":'), text, F.lit("}"))
    schema = _json_schema(frame.select(line).dropna())
    return F.from_json(line, schema)["cell"] if schema.names == ["cell"] else text


def _json_schema(lines: DataFrame) -> T.StructType:
    spark = lines.sparkSession
    jvm: Any = spark._jvm  # PySpark offers this reader only for Python RDDs, which are slow.
    reader = spark._jsparkSession.read().option("columnNameOfCorruptRecord", _DAMAGED)
    inferred = reader.json(getattr(lines._jdf, "as")(jvm.Encoders.STRING()))
    depth = 0
    for mark in re.findall("[<>]", inferred.schema().catalogString()):
        depth += 1 if mark == "<" else -1
        require(depth <= MAX_DEPTH, f"the logs are nested more than {MAX_DEPTH} deep, the limit.")
    return DataFrame(inferred, spark).schema


def _json(spark: SparkSession, files: Sequence[File], style: Style, dsjson: bool) -> DataFrame:
    read = partial(batches.json_blocks, style=style, dsjson=dsjson)
    lines = _spread(_fetched(spark, [file.url for file in files], read, T.StructType().add("__json", "string")), files)
    schema = _json_schema(lines.select("__json"))
    require(bool(schema.names), f"cannot read {files[0].url}: no line of it is a JSON object with fields.")
    allow_for_width(spark, schema)
    record = F.from_json("__json", schema, {"columnNameOfCorruptRecord": _DAMAGED}).alias("record")
    if _DAMAGED in schema.names:
        found = lines.where(record[_DAMAGED].isNotNull()).select(file_url(), LINE, F.left("__json", F.lit(60)))
        for url, number, start in found.take(1):
            raise InputError(f"cannot read {url}: line {number:,} is not JSON, or is nested too deep: {start}")
    known = set(map(fold, schema.names))
    others = [column(name) for name in lines.columns if fold(name) not in {*known, "__json"}]
    # Unlike `record.*`, this parses a line once however many fields it has.
    return _tidy(lines.select(F.inline(F.array(record)), *others)).persist()


def file_url() -> Column:
    """As `File.url` spells it."""
    return F.regexp_replace(F.url_decode(F.replace(F.col(FILE), F.lit("+"), F.lit("%2B"))), "^file:/+", "/")


def read_parquet(spark: SparkSession, urls: Sequence[str]) -> DataFrame:
    """Files that differ in their columns are read apart, since Spark cannot merge an int with a double."""
    groups: dict[tuple[pa.Schema, str | None, tuple[str, ...]], list[str]] = {}
    with ThreadPoolExecutor(8) as threads:
        footers = list(threads.map(_footer, urls))
    for url, (schema, _) in zip(urls, footers, strict=True):
        keys = tuple(partition_values(url))
        root = None if "://" in url else url.rsplit("/", len(keys) + 1)[0] if keys else ""
        groups.setdefault((schema, root, keys), []).append(url)
    limit_batches(spark, min(size for _, size in footers))
    frames = []
    for (schema, root, _), alike in groups.items():
        if root is None:
            own = from_arrow_schema(pa.schema([field.with_type(_for_spark(field.type)) for field in schema]))
            frame = _fetched(spark, alike, batches.parquet_blocks, own)
        else:
            reader = spark.read.options(**({"basePath": f"file://{root}"} if root else {}))
            frame = reader.parquet(*("file://" + re.sub(r"([\\\[\]{}*?])", r"\\\1", url) for url in alike))
            frame = frame.withColumns({FILE: F.col("_metadata.file_path"), LINE: F.col("_metadata.row_index")})
            frame = _as_written(frame, schema)
            allow_for_width(spark, frame.schema)
        frames.append(_tidy(frame))
    return _union(frames)


def _footer(url: str) -> tuple[pa.Schema, int]:
    with reading(url), locate(url).open("rb") as file:
        footer = pq.read_metadata(file)
        schema = footer.schema.to_arrow_schema().remove_metadata()
    require(_depth(pa.struct(schema)) <= MAX_DEPTH, f"{url} is nested more than {MAX_DEPTH} deep, the limit.")
    return schema, batches.rows_at_once(footer)


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _for_spark(kind: pa.DataType) -> pa.DataType:
    """The nearest type that Spark takes from Arrow."""
    if pa.types.is_dictionary(kind):
        return _for_spark(kind.value_type)
    if pa.types.is_map(kind):
        return pa.map_(_for_spark(kind.key_type), _for_spark(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _for_spark(field.type)) for field in kind])
    if kind.num_fields:
        return pa.list_(_for_spark(kind.value_type))
    if pa.types.is_unsigned_integer(kind):
        return pa.decimal128(20, 0) if kind.bit_width == 64 else pa.int64()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC")
    return {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(kind, kind)


def _as_written(frame: DataFrame, schema: pa.Schema) -> DataFrame:
    """Spark takes pandas' nanosecond timestamps for integers, and its columns of nothing but None too."""
    types, changes = dict(frame.dtypes), {}
    for field in schema:
        if pa.types.is_timestamp(field.type) and types[field.name] == "bigint":
            changes[field.name] = F.timestamp_micros(F.call_function("div", column(field.name), F.lit(1000)))
        elif pa.types.is_null(field.type):
            changes[field.name] = F.lit(None)
    return frame.withColumns(changes) if changes else frame


def _tidy(frame: DataFrame) -> DataFrame:
    """Names that differ only in letter case or in the spaces around them are one column."""
    alike: dict[str, list[int]] = {}
    names = frame.columns
    for index, name in enumerate(names):
        alike.setdefault(fold(name), []).append(index)
    if len(alike) == len(names):
        return frame if all(name == name.strip() for name in names) else frame.toDF(*map(str.strip, names))
    numbered = frame.toDF(*(f"_{index}" for index in range(len(names))))
    return numbered.select([F.coalesce(*(f"_{i}" for i in at)).alias(names[at[0]].strip()) for at in alike.values()])


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    """A column that is text in any file is text in all, and flags beside numbers are 0 or 1."""
    if len(frames) == 1:
        return frames[0]
    types: dict[str, set[T.DataType]] = {}
    for field in (field for frame in frames for field in frame.schema):
        types.setdefault(fold(field.name), set()).add(field.dataType)

    def converted(field: T.StructField) -> Column | None:
        own, others = field.dataType, types[fold(field.name)] - {field.dataType}
        if T.StringType() in others and isinstance(own, T.AtomicType):
            return Value(column(field.name), own).text()
        beside_numbers = own == T.BooleanType() and any(isinstance(other, T.NumericType) for other in others)
        return column(field.name).cast("int") if beside_numbers else None

    casts = [{f.name: to for f in frame.schema if (to := converted(f)) is not None} for frame in frames]
    alike = [frame.withColumns(each) if each else frame for frame, each in zip(frames, casts, strict=True)]
    join = partial(reduce, lambda a, b: a.unionByName(b, allowMissingColumns=True))
    try:
        return join(alike)
    except AnalysisException:  # Spark gives only the column's position.
        for name in (name for name, kinds in types.items() if len(kinds) > 1):
            try:
                join(frame.select([column(c) for c in frame.columns if fold(c) == name]) for frame in alike)
            except AnalysisException:
                found = " and ".join(sorted(f"{kind.simpleString():.80}" for kind in types[name]))
                raise InputError(f"the log files disagree on what {name!r} holds: {found}. Save it one way.") from None
        raise
