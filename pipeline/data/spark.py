"""A Spark session: the caller's own, one on a cluster, or an embedded one that talks to loopback only."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast
from zipfile import ZipFile

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from pipeline.data.launch import Launch
from pipeline.errors import InputError, PipelineError
from pipeline.storage import code_digest

_SQL_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "4096",
    "spark.sql.inMemoryColumnarStorage.batchSize": "2000",
    "spark.sql.inMemoryColumnarStorage.compressed": "false",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # It would turn 007 into 7.
    "spark.sql.codegen.hugeMethodLimit": "8000",  # The JVM does not compile longer methods.
    "spark.sql.constraintPropagation.enabled": "false",  # Slow to plan with many features.
}
_ABOUT_INPUT = r"MALFORMED_RECORD|_READ_FILE|CANNOT_MERGE|CAST_|DIVIDE_BY|_OVERFLOW|COLUMN_|AMBIGUOUS_REFERENCE"


@contextmanager
def spark_session(launch: Launch) -> Iterator[SparkSession]:
    """Spark's complaints about the logs, and its executors', leave the block as `InputError`."""
    with launch:
        spark = launch.session()
        try:
            yield launch.enter_context(_borrowed(SparkSession.getActiveSession() or spark, launch.settings))
        except (PySparkException, Py4JJavaError) as error:
            if refusal := re.search(r"^pipeline\.errors\.InputError: (.*)", str(error), re.MULTILINE):
                raise InputError(refusal[1]) from None
            if failure := re.search(r"^(?:\w*OS|Permission)Error: (.*)", str(error), re.MULTILINE):
                raise PipelineError(f"a Spark executor could not read or write a file: {failure[1]}") from None
            if not re.search(_ABOUT_INPUT, str(error)):
                raise
            raise InputError(f"cannot read the logs: {summary(error)}") from None


def summary(error: Exception) -> str:
    """Spark's own sentences and the root cause, without stacks or plans."""
    text = str(error)
    causes = re.findall(r"\[[A-Z_.]{8,}\] (.*)", text) + re.findall(r"Caused by: [\w.$]+: (?!\[)(.*)", text)[-1:]
    sentences = (cause.split(" SQLSTATE")[0][:400] for cause in causes or text.strip().splitlines()[:1])
    return " ".join(list(dict.fromkeys(sentences))[:4])


@contextmanager
def _borrowed(theirs: SparkSession, settings: Mapping[str, str]) -> Iterator[SparkSession]:
    """A copy has their views and tables, and its settings are its own."""
    context = theirs.sparkContext
    spark = SparkSession(context, theirs._jsparkSession.cloneSession())
    for key, value in {**_SQL_SETTINGS, **settings}.items():
        if spark.conf.isModifiable(key):
            spark.conf.set(key, value)
    _ship_package(context)
    # The executors reach object stores themselves, as the driver does.
    context.environment.update({k: v for k, v in os.environ.items() if k.startswith(("AWS_", "FSSPEC_"))})
    cache = spark._jsparkSession.sharedState().cacheManager()
    was_empty = cache.isEmpty()
    try:
        _activate(spark)
        yield spark
    finally:
        with suppress(Py4JError, OSError):
            _activate(theirs)
            if was_empty:  # Otherwise it holds the caller's own frames.
                cache.clearCache()


def _activate(spark: SparkSession) -> None:
    SparkSession._activeSession = spark
    cast(Any, spark._jvm).org.apache.spark.sql.SparkSession.setActiveSession(spark._jsparkSession)


def _ship_package(context: SparkContext) -> None:
    """So that the executors run this code, whether or not it is installed there."""
    archive, root = Path(cast(Any, context)._temp_dir, f"policyloop-{code_digest()}.zip"), Path(__file__).parents[2]
    if not archive.exists():
        with ZipFile(archive, "w") as file:
            for source in (root / "pipeline").rglob("*.py"):
                file.write(source, source.relative_to(root))
        before = list(sys.path)
        context.addPyFile(str(archive))
        sys.path[:] = before
