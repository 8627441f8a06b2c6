"""Python work on Spark's frames, a batch of rows at a time."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from pipeline.data.values import literal

_T = TypeVar("_T")
_MOST_COMPILED_FIELDS = 1000
_BATCH_BYTES, _BYTES_SETTING = 16 << 20, "spark.sql.execution.arrow.maxBytesPerBatch"


def gathered(frame: DataFrame, work: Callable[[Iterable[pa.RecordBatch]], Iterable[_T]]) -> Iterator[_T]:
    """What `work` yields for each partition."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for result in work(batches):
            yield pa.record_batch([pa.array([pickle.dumps(result)])], ["result"])

    return (pickle.loads(result) for (result,) in frame.mapInArrow(run, "result binary").collect())


def over_files(
    spark: SparkSession, urls: Sequence[str], read: Callable[[str], Iterable[pa.RecordBatch]], schema: StructType | str
) -> DataFrame:
    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for index in (index for batch in batches for index in batch[0].to_pylist()):
            yield from read(urls[index])

    tasks = min(len(urls), max(2 * spark.sparkContext.defaultParallelism, len(urls) // 16))
    return spark.range(0, len(urls), 1, tasks).mapInArrow(run, schema)


def small_table(spark: SparkSession, rows: Sequence[Mapping[str, object]], columns: str) -> DataFrame:
    """Unlike `createDataFrame`, this starts no Python worker."""
    return spark.range(0, 1, 1, 1).select(F.inline(literal(rows, f"array<struct<{columns}>>")))


def allow_for_width(spark: SparkSession, schema: StructType) -> None:
    """Spark writes and compiles Java for each field, which takes minutes for thousands. Interpreting is quicker."""
    if schema.simpleString().count(":") > _MOST_COMPILED_FIELDS:
        spark.conf.set("spark.sql.codegen.factoryMode", "NO_CODEGEN")


@contextmanager
def batches_of_known_width(spark: SparkSession, row_bytes: int) -> Iterator[None]:
    """Spark then need not measure its Arrow batch after every row, which takes a sixth of its time."""
    limit_batches(spark, max(1, _BATCH_BYTES // row_bytes))
    before = str(spark.conf.get(_BYTES_SETTING))
    spark.conf.set(_BYTES_SETTING, str(2**31 - 1))  # This value alone turns the measuring off.
    yield
    spark.conf.set(_BYTES_SETTING, before)


def limit_batches(spark: SparkSession, rows: int) -> None:
    """Spark sizes its batches in rows, however wide they are."""
    for setting in ("spark.sql.parquet.columnarReaderBatchSize", "spark.sql.execution.arrow.maxRecordsPerBatch"):
        spark.conf.set(setting, str(min(rows, int(str(spark.conf.get(setting))))))
