"""policyloop: decision logs in, a provably better policy out."""

import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# MLflow and ONNX Runtime read these as they are imported, and otherwise report usage to their makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# Torch then asks Linux for huge pages, without which filling a pool is mostly page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def run(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Do what `policyloop run` does, for a config file or its contents, and return the result."""
    # Imported here so that importing any part of the package does not start the whole stack.
    loaded = import_module("pipeline.config").load_config(config, overrides)
    result: dict[str, Any] = import_module("pipeline.driver").run(loaded)
    return result
