"""The MLflow UI over a config's own store."""

import os
import sys

from pipeline.config import Config
from pipeline.errors import require
from pipeline.processes import environment
from pipeline.tracking.store import Store


def serve_ui(config: Config, host: str, port: int) -> None:
    """Become the MLflow server."""
    with Store(config).session() as store:
        require(not store.uri.startswith("http"), f"this config is tracked on a server: open {store.shown}")
        _ = store.experiment  # The store must exist.
    arguments = ["server", "--host", host, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    arguments += ["--default-artifact-root", (config.output / "artifacts").as_uri()]
    with environment(MLFLOW_BACKEND_STORE_URI=store.uri, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        os.execv(sys.executable, [sys.executable, "-m", "mlflow", *arguments])
