"""Policies as MLflow models."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
from mlflow.exceptions import MlflowException

import pipeline
from pipeline.errors import InputError
from pipeline.processes import environment
from pipeline.secrets import redact


@contextmanager
def downloaded(reference: str, uri: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # MLflow resolves `models:/` by these, whatever it is passed.
            with environment(MLFLOW_TRACKING_URI=uri, MLFLOW_REGISTRY_URI=uri):
                folder = mlflow.artifacts.download_artifacts(reference, dst_path=scratch)
        except MlflowException as error:
            if uri.startswith("http") and error.get_http_status_code() >= 500:
                raise
            raise InputError(redact(f"cannot load the model {reference}: {error}")) from None
        except FileNotFoundError as error:
            raise InputError(redact(f"cannot load the model {reference}: {error}")) from None
        yield Path(folder)


def save_pyfunc(policy: Path, folder: Path) -> None:
    """Both are local."""
    needs = [
        f"{name}=={version(name)}"
        for name in ("mlflow", "onnxruntime", "numpy", "pandas", "scipy", "pillow", "python-dateutil")
    ]
    code = str(Path(pipeline.__file__).parent / "export" / "pyfunc.py")
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(folder), python_model=code, artifacts={"policy": str(policy)}, pip_requirements=needs
        )
