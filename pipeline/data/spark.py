"""A Spark session: the caller's own, one on a cluster, or an embedded one that talks to loopback only."""

import logging
import os
import pickle
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar, cast
from zipfile import ZipFile

import psutil
import pyarrow as pa
import pyspark
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from pipeline.config import Config
from pipeline.data.files import log_files
from pipeline.data.values import literal
from pipeline.errors import InputError, PipelineError, require
from pipeline.processes import environment, no_survivors, own_signals
from pipeline.storage import Location, code_digest

_T = TypeVar("_T")
_SQL_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "4096",
    "spark.sql.inMemoryColumnarStorage.batchSize": "2000",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # It would turn 007 into 7.
    "spark.sql.codegen.hugeMethodLimit": "8000",  # The JVM does not compile longer methods.
    "spark.sql.constraintPropagation.enabled": "false",  # Slow to plan with many features.
}
_SMALL_LOGS = 8 << 20
_ABOUT_INPUT = r"MALFORMED_RECORD|_READ_FILE|CANNOT_MERGE|CAST_|DIVIDE_BY|_OVERFLOW|COLUMN_|AMBIGUOUS_REFERENCE"


@contextmanager
def spark_for(config: Config) -> Iterator[SparkSession]:
    log = config.output / "diagnostics" / "spark.log"
    small = bool(config.logs.path) and sum(file.size for file in log_files(config.logs)) < _SMALL_LOGS
    with spark_session(log, config.cluster.spark, config.cluster.spark_conf, small) as spark:
        yield spark


@contextmanager
def spark_session(
    log: Location, master: str | None = None, settings: Mapping[str, str] = {}, small: bool = True
) -> Iterator[SparkSession]:
    """Spark's complaints about the logs, and its executors', leave the block as `InputError`."""
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True  # They print each error again, with its stack.
    logging.getLogger().addFilter(_not_from_py4j)
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        if "PYSPARK_GATEWAY_PORT" in os.environ and not SparkContext._active_spark_context:  # Under spark-submit.
            SparkSession.builder.config(map=dict(settings)).getOrCreate()
        spark = SparkSession._instantiatedSession or stack.enter_context(_started(log, master, settings, small))
        try:
            yield stack.enter_context(_borrowed(SparkSession.getActiveSession() or spark, settings))
        except (PySparkException, Py4JJavaError) as error:
            if refusal := re.search(r"^pipeline\.errors\.InputError: (.*)", str(error), re.MULTILINE):
                raise InputError(refusal[1]) from None
            if failure := re.search(r"^(?:\w*OS|Permission)Error: (.*)", str(error), re.MULTILINE):
                raise PipelineError(f"a Spark executor could not read or write a file: {failure[1]}") from None
            if not re.search(_ABOUT_INPUT, str(error)):
                raise
            raise InputError(f"cannot read the logs: {summary(error)}") from None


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


def limit_batches(spark: SparkSession, rows: int) -> None:
    """Spark sizes its batches in rows, however wide they are."""
    for setting in ("spark.sql.parquet.columnarReaderBatchSize", "spark.sql.execution.arrow.maxRecordsPerBatch"):
        spark.conf.set(setting, str(min(rows, int(str(spark.conf.get(setting))))))


def _not_from_py4j(record: logging.LogRecord) -> bool:
    """It logs a traceback, on its own logger or the root one, for each call that Ctrl-C cuts short."""
    return "py4j" not in Path(record.pathname).parts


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


@contextmanager
def _log_file(log: Location, scratch: str) -> Iterator[IO[bytes]]:
    local = log if isinstance(log, Path) else Path(scratch, log.name)
    local.parent.mkdir(parents=True, exist_ok=True)
    try:
        with local.open("ab") as output:
            yield output
    finally:
        if local is not log:
            log.write_bytes(local.read_bytes())


@contextmanager
def _started(log: Location, master: str | None, settings: Mapping[str, str], small: bool) -> Iterator[SparkSession]:
    home = os.environ.get("JAVA_HOME")
    require(
        shutil.which("java", path=f"{home}/bin" if home else None) is not None,
        f"Spark needs Java 17 or 21, and there is no java {f'in JAVA_HOME ({home})' if home else 'on PATH'}. "
        "Install one (on Debian or Ubuntu: apt install openjdk-17-jre-headless), or set JAVA_HOME.",
    )
    embedded = master is None or master.startswith("local")
    _check_reachable(master or "")
    with ExitStack() as stack:
        scratch, mark = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(no_survivors())
        output = stack.enter_context(_log_file(log, scratch))
        options = f"-XX:+UseParallelGC -XX:-UsePerfData -Djava.io.tmpdir={scratch}"
        options += (
            " -XX:TieredStopAtLevel=1" * small
        )  # On little data, the optimising compiler costs more than it saves.
        python = sys.executable if embedded else os.environ.get("PYSPARK_PYTHON", sys.executable)
        variables = {"PYSPARK_PYTHON": settings.get("spark.pyspark.python", python)}
        conf = SparkConf(loadDefaults=False).setMaster(master or "local[*]").setAppName("policyloop")
        if embedded:
            # Hadoop looks this machine's name up, which would ask a name server if /etc/hosts lacks it.
            hosts = Path(scratch, "hosts")
            hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
            options += f" -Djdk.net.hosts.file={hosts} -Darrow.enable_unsafe_memory_access=true"
            conf.set("spark.shuffle.compress", "false")  # Floats do not shrink, and there is no network to spare.
            variables |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
            if Path(pyspark.__file__).is_file():  # It is not in an archive.
                shutil.copy(Path(__file__).with_name("daemon.py"), Path(scratch, "policyloop_daemon.py"))
                variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), scratch]))
                conf.set("spark.python.daemon.module", "policyloop_daemon")
            conf.set("spark.sql.shuffle.partitions", str(2 * (os.cpu_count() or 1)))
        conf.set("spark.driver.memory", f"{max(1024, psutil.virtual_memory().available // 3 >> 20)}m")
        conf.set("spark.driver.extraJavaOptions", options)
        conf.set("spark.sql.warehouse.dir", scratch)
        for feature in ("ui.enabled", "ui.showConsoleProgress", "python.sql.dataFrameDebugging.enabled"):
            conf.set(f"spark.{feature}", "false")
        # These go on Java's command line, where anyone can read them. The others may be secrets.
        conf.setAll([item for item in settings.items() if item[0].startswith(("spark.driver.", "spark.jars"))])
        stack.enter_context(environment(**variables))
        spark = gateway = None
        try:
            with environment(**mark), own_signals():
                gateway = launch_gateway(conf, popen_kwargs={"stdout": output, "stderr": output})
                spark = SparkSession(SparkContext(conf=conf.setAll(list(settings.items())), gateway=gateway))
        except PySparkRuntimeError:
            raise InputError(f"Spark's Java process did not start; it needs Java 17 or 21. See {log}.") from None
        except (Py4JJavaError, PySparkException) as error:
            cause = str(getattr(error, "java_exception", error)).splitlines()[0]
            raise InputError(f"Spark did not start: {cause}. Check cluster.spark and cluster.spark_conf.") from None
        else:
            yield spark
        finally:
            with suppress(Py4JError, OSError):  # Ctrl-C may have broken the connection.
                if spark:
                    spark.stop()
                if gateway:
                    gateway.shutdown()
            # PySpark would otherwise reuse the dead JVM in a later session.
            SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None
            SparkSession._activeSession = SparkSession._instantiatedSession = None


def _check_reachable(master: str) -> None:
    """Spark would try a standalone master for a minute, and then fail obscurely."""
    if address := re.fullmatch(r"spark://([^:,]+):(\d+)/?", master):
        try:
            socket.create_connection((address[1], int(address[2])), timeout=10).close()
        except OSError as error:
            raise PipelineError(f"cluster.spark: cannot reach the master at {master}: {error}") from None
