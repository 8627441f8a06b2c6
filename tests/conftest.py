import os
from pathlib import Path

import pytest
from hypothesis import settings

import pipeline  # noqa: F401  Turns MLflow's telemetry off before any test imports it.
from tests.servers import free_port, s3_server, s3_variables

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Test files run side by side, and idle threads spin.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
_SLOW_FILES = ["test_command", "test_cluster", "test_faults", "test_simulators", "test_pipeline", "test_verdict"]


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    items.sort(key=lambda item: [*_SLOW_FILES, item.path.stem].index(item.path.stem))


@pytest.fixture(autouse=True)
def own_tracking(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """One real Spark for all tests. The pipeline borrows a session that is already running."""
    from pipeline.data.launch import Launch
    from pipeline.data.spark import spark_session

    with spark_session(Launch(tmp_path_factory.mktemp("spark") / "spark.log")) as session:
        yield session


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    from pipeline.cluster.embedded import embedded_ray
    from pipeline.processes import environment

    # Workers unpickle functions from the tests and the benchmarks.
    with (
        environment(PYTHONPATH=str(Path(__file__).parents[1])),
        embedded_ray(3, tmp_path_factory.mktemp("ray") / "logs"),
    ):
        yield


@pytest.fixture
def s3(monkeypatch):
    """A bucket's URL, on a real S3 server that this process and its children are pointed at."""
    port = free_port()
    for name, value in s3_variables(port).items():
        monkeypatch.setenv(name, value)
    with s3_server(port) as bucket:
        yield bucket
