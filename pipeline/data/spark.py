"""A Spark session: the caller's own, or else an embedded one that talks to loopback only."""

import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from pipeline.errors import InputError, require
from pipeline.processes import environment, no_survivors, own_signals

_SQL_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "256",  # Of pictures.
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # It would turn 007 into 7.
    "spark.sql.csv.parser.columnPruning.enabled": "false",  # It would hide rows with too few cells.
    "spark.sql.codegen.hugeMethodLimit": "8000",  # The JVM does not compile longer methods.
    "spark.sql.constraintPropagation.enabled": "false",  # Slow to plan with many features.
}
_ABOUT_INPUT = r"MALFORMED_RECORD|FAILED_READ_FILE|CANNOT_READ_FILE|CANNOT_MERGE|CAST_|DIVIDE_BY|_OVERFLOW|COLUMN_"


@contextmanager
def spark_session(log: Path) -> Iterator[SparkSession]:
    """Spark's complaints about the logs leave the block as `InputError`."""
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True  # They print each error again, with its stack.
    logging.getLogger().addFilter(_not_from_py4j)
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    with _embedded(log) if SparkSession.getActiveSession() is None else _borrowed() as spark:
        try:
            yield spark
        except (PySparkException, Py4JJavaError) as error:
            if not re.search(_ABOUT_INPUT, str(error)):
                raise
            raise InputError(f"cannot read the logs: {summary(error)}") from None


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
def _borrowed() -> Iterator[SparkSession]:
    spark = SparkSession.active().newSession()
    for key, value in _SQL_SETTINGS.items():
        spark.conf.set(key, value)
    yield spark


@contextmanager
def _embedded(log: Path) -> Iterator[SparkSession]:
    home = os.environ.get("JAVA_HOME")
    require(
        shutil.which("java", path=f"{home}/bin" if home else None) is not None,
        f"Spark needs Java 17 or 21, and there is no java {f'in JAVA_HOME ({home})' if home else 'on PATH'}. "
        "Install one (on Debian or Ubuntu: apt install openjdk-17-jre-headless), or set JAVA_HOME.",
    )
    log.parent.mkdir(parents=True, exist_ok=True)
    loopback = environment(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost", PYSPARK_PYTHON=sys.executable)
    with tempfile.TemporaryDirectory() as scratch, no_survivors() as mark, loopback, log.open("ab") as output:
        # Hadoop looks this machine's name up, which would ask a name server if /etc/hosts lacks it.
        hosts = Path(scratch, "hosts")
        hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
        options = f"-XX:+UseParallelGC -XX:-UsePerfData -Djdk.net.hosts.file={hosts} -Djava.io.tmpdir={scratch}"
        conf = SparkConf(loadDefaults=False).setMaster("local[*]").setAppName("policyloop")
        conf.setAll(list(_SQL_SETTINGS.items()))
        conf.set("spark.driver.memory", f"{max(1024, psutil.virtual_memory().available // 3 >> 20)}m")
        conf.set("spark.driver.extraJavaOptions", options)
        conf.set("spark.sql.shuffle.partitions", str(2 * (os.cpu_count() or 1)))
        conf.set("spark.sql.warehouse.dir", scratch)
        for feature in ("ui.enabled", "ui.showConsoleProgress", "python.sql.dataFrameDebugging.enabled"):
            conf.set(f"spark.{feature}", "false")
        try:
            with environment(**mark):
                gateway = launch_gateway(conf, popen_kwargs={"stdout": output, "stderr": output})
        except PySparkRuntimeError:
            raise InputError(f"Spark's Java process did not start; it needs Java 17 or 21. See {log}.") from None
        spark = None
        try:
            with own_signals():
                spark = SparkSession(SparkContext(conf=conf, gateway=gateway))
            yield spark
        finally:
            with suppress(Py4JError, OSError):  # Ctrl-C may have broken the connection.
                if spark:
                    spark.stop()
                gateway.shutdown()
            # PySpark would otherwise reuse the dead JVM in a later session.
            SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None
