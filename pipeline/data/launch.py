"""Starting and ending Spark's Java process."""

import os
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
import pyspark
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from pipeline.errors import InputError, PipelineError, require
from pipeline.processes import environment, no_survivors, own_signals
from pipeline.storage import Location

_JAVA = "-XX:+IgnoreUnrecognizedVMOptions -XX:+UseParallelGC -XX:-UsePerfData -XX:+UseTransparentHugePages"
# Java's optimising compiler costs more than it saves, except on the loops over many rows.
_QUICK_COMPILER = "-XX:TieredStopAtLevel=1"
_PATIENT_COMPILER = (
    "-XX:Tier4InvocationThreshold=100000 -XX:Tier4MinInvocationThreshold=12000 "
    "-XX:Tier4CompileThreshold=300000 -XX:Tier4BackEdgeThreshold=800000"
)
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def _heap_megabytes() -> int:
    """Java fills whatever it is given, and Spark spills to disk, so more than this only starves the rest."""
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.exists()]
    room = min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit != "max")])
    return max(1024, min(room // 3 >> 20, 1024 * max(2, os.cpu_count() or 1)))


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
def started(log: Location, master: str | None, settings: Mapping[str, str], small: bool) -> Iterator[SparkSession]:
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
        options = f"{_JAVA} {_QUICK_COMPILER if small else _PATIENT_COMPILER} -Djava.io.tmpdir={scratch}"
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
        conf.set("spark.driver.memory", f"{_heap_megabytes()}m")
        conf.set("spark.driver.extraJavaOptions", options)
        conf.set("spark.sql.warehouse.dir", scratch)
        for feature in ("ui.enabled", "ui.showConsoleProgress", "python.sql.dataFrameDebugging.enabled"):
            conf.set(f"spark.{feature}", "false")
        # These go on Java's command line, where anyone can read them. The others may be secrets.
        conf.setAll([item for item in settings.items() if item[0].startswith(("spark.driver.", "spark.jars"))])
        stack.enter_context(environment(**variables))
        spark = gateway = None
        try:
            with environment(**mark):
                gateway = launch_gateway(conf, popen_kwargs={"stdout": output, "stderr": output})
            with own_signals():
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
