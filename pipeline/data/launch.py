"""Starting and ending Spark's Java process."""

import logging
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self, cast

import psutil
import pyspark
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from pipeline.config import Config
from pipeline.data.files import log_files
from pipeline.errors import InputError, PipelineError, require
from pipeline.processes import environment, has_child_with, no_survivors
from pipeline.storage import Location

JAVA_OPTIONS = (
    "-XX:+IgnoreUnrecognizedVMOptions -XX:+UseParallelGC -XX:-UsePerfData -XX:+UseTransparentHugePages "
    # Spark's start is mostly the loading of its own classes, which need neither verifying nor collecting.
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote -XX:MetaspaceSize=256m"
)
# Java's optimising compiler costs more than it saves, except on the loops over many rows.
_QUICK_COMPILER = "-XX:TieredStopAtLevel=1"
PATIENT_COMPILER = (
    "-XX:Tier4InvocationThreshold=100000 -XX:Tier4MinInvocationThreshold=12000 "
    "-XX:Tier4CompileThreshold=300000 -XX:Tier4BackEdgeThreshold=800000"
)
ON_ONE_MACHINE = {
    "spark.shuffle.compress": "false",  # Floats do not shrink, and there is no network to spare.
    "spark.shuffle.checksum.enabled": "false",  # It only explains a fetch that has already failed.
    "spark.shuffle.file.buffer": "128k",
    "spark.buffer.size": str(1 << 20),
    "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
}
ON_LOOPBACK = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
_SMALL_LOGS = 64 << 20
_STARTING_SECONDS = 15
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


class Launch(ExitStack):
    """A Spark of our own. It starts in the background, since that takes seconds. Once closed, it may start again."""

    def __init__(
        self, log: Location, master: str | None = None, settings: Mapping[str, str] = {}, *, small: bool = True
    ) -> None:
        super().__init__()
        self.log, self.master, self.settings, self.small = log, master, settings, small
        self._starting: Future[SparkSession] | None = None
        _quieten()

    @classmethod
    def of(cls, config: Config) -> Self:
        small = bool(config.logs.path) and sum(file.size for file in log_files(config.logs)) < _SMALL_LOGS
        log = config.output / "diagnostics" / "spark.log"
        return cls(log, config.cluster.spark, config.cluster.spark_conf, small=small)

    def begin(self) -> None:
        """It does nothing if the caller has a Spark already."""
        if self._starting or SparkSession._instantiatedSession or "PYSPARK_GATEWAY_PORT" in os.environ:
            return
        _check_java()
        _check_reachable(self.master or "")
        scratch = self.enter_context(tempfile.TemporaryDirectory())
        output = self.enter_context(_log_file(self.log, scratch))
        self.callback(self._forget)
        thread, mark = self.enter_context(ThreadPoolExecutor(1)), self.enter_context(no_survivors())
        conf, variables = _configured(self.master, self.settings, scratch, small=self.small)
        self.enter_context(environment(**variables))
        with environment(**mark):
            self._starting = starting = thread.submit(self._start, conf, output)
            self.callback(_stop, starting)
            while not (starting.done() or has_child_with(mark)):
                time.sleep(0.005)

    def session(self) -> SparkSession:
        self.begin()
        if self._starting:
            return self._starting.result()
        if not SparkContext._active_spark_context:  # Under spark-submit.
            SparkSession.builder.config(map=dict(self.settings)).getOrCreate()
        return SparkSession._instantiatedSession or SparkSession.builder.getOrCreate()

    def _start(self, conf: SparkConf, output: IO[bytes]) -> SparkSession:
        try:
            gateway = launch_gateway(conf, popen_kwargs={"stdout": output, "stderr": output})
            return SparkSession(SparkContext(conf=conf.setAll(list(self.settings.items())), gateway=gateway))
        except PySparkRuntimeError:
            raise InputError(f"Spark's Java process did not start; it needs Java 17 or 21. See {self.log}.") from None
        except (Py4JJavaError, PySparkException) as error:
            cause = str(getattr(error, "java_exception", error)).splitlines()[0]
            raise InputError(f"Spark did not start: {cause}. Check cluster.spark and cluster.spark_conf.") from None

    def _forget(self) -> None:
        """PySpark would otherwise reuse the dead JVM in a later session."""
        if gateway := SparkContext._gateway:
            with suppress(Py4JError, OSError):
                gateway.shutdown()
            with cast(Any, gateway).proc as java:  # Leaving this waits for it, or it would linger as a zombie.
                java.kill()
        self._starting = SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None
        SparkSession._activeSession = SparkSession._instantiatedSession = None


def _stop(starting: Future[SparkSession]) -> None:
    """One that is still starting is given a while, since PySpark complains if it is killed then."""
    with suppress(PipelineError, Py4JError, OSError):  # Ctrl-C may have broken the connection.
        starting.result(_STARTING_SECONDS).stop()


def _configured(
    master: str | None, settings: Mapping[str, str], scratch: str, *, small: bool
) -> tuple[SparkConf, dict[str, str]]:
    """Also returns the environment that it needs."""
    embedded = master is None or master.startswith("local")
    options = f"{JAVA_OPTIONS} {_QUICK_COMPILER if small else PATIENT_COMPILER} -Djava.io.tmpdir={scratch}"
    python = sys.executable if embedded else os.environ.get("PYSPARK_PYTHON", sys.executable)
    variables = {"PYSPARK_PYTHON": settings.get("spark.pyspark.python", python)}
    conf = SparkConf(loadDefaults=False).setMaster(master or "local[*]").setAppName("policyloop")
    if embedded:
        options += f" {without_name_server(scratch)} -Darrow.enable_unsafe_memory_access=true"
        conf.setAll(list(ON_ONE_MACHINE.items()))
        variables |= ON_LOOPBACK
        if Path(pyspark.__file__).is_file():  # It is not in an archive.
            shutil.copy(Path(__file__).with_name("daemon.py"), Path(scratch, "policyloop_daemon.py"))
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), scratch]))
            conf.set("spark.python.daemon.module", "policyloop_daemon")
    conf.set("spark.driver.memory", f"{_heap_megabytes()}m")
    conf.set("spark.driver.extraJavaOptions", options)
    conf.set("spark.sql.warehouse.dir", scratch)
    for feature in ("ui.enabled", "ui.showConsoleProgress", "python.sql.dataFrameDebugging.enabled"):
        conf.set(f"spark.{feature}", "false")
    # These go on Java's command line, where anyone can read them. The others may be secrets.
    conf.setAll([item for item in settings.items() if item[0].startswith(("spark.driver.", "spark.jars"))])
    return conf, variables


def without_name_server(scratch: str) -> str:
    """A Java option. Hadoop looks this machine's name up, which would ask a name server if /etc/hosts lacks it."""
    hosts = Path(scratch, "hosts")
    hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
    return f"-Djdk.net.hosts.file={hosts}"


def _quieten() -> None:
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True  # They print each error again, with its stack.
    logging.getLogger().addFilter(_not_from_py4j)
    logging.getLogger("py4j").setLevel(logging.CRITICAL)


def _not_from_py4j(record: logging.LogRecord) -> bool:
    """It logs a traceback, on its own logger or the root one, for each call that Ctrl-C cuts short."""
    return "py4j" not in Path(record.pathname).parts


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    require(
        shutil.which("java", path=f"{home}/bin" if home else None) is not None,
        f"Spark needs Java 17 or 21, and there is no java {f'in JAVA_HOME ({home})' if home else 'on PATH'}. "
        "Install one (on Debian or Ubuntu: apt install openjdk-17-jre-headless), or set JAVA_HOME.",
    )


def _check_reachable(master: str) -> None:
    """Spark would try a standalone master for a minute, and then fail obscurely."""
    if address := re.fullmatch(r"spark://([^:,]+):(\d+)/?", master):
        try:
            socket.create_connection((address[1], int(address[2])), timeout=10).close()
        except OSError as error:
            raise PipelineError(f"cluster.spark: cannot reach the master at {master}: {error}") from None
