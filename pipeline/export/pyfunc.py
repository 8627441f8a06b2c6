"""MLflow's view of a policy. MLflow stores this file in the model and runs it, without the package."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext


class BadRequest(MlflowException, ValueError):
    """MLflow's server tells the caller the cause only for its own exceptions."""


class Policy(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        folder = Path(context.artifacts["policy"])
        # Loaded by path, so that models made by different releases can share a process.
        spec = spec_from_file_location(f"policyloop_{uuid4().hex}", folder / "serving" / "__init__.py")
        assert spec
        sys.modules[spec.name] = module_from_spec(spec)
        self.decider = import_module(f"{spec.name}.decider").Decider(folder)

    # Of the annotations that MLflow accepts, this is one that it does not enforce.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        """A decision for each row of a data frame, each dict of a list, or one dict."""
        if isinstance(model_input, dict) and self._is_by_column(model_input):
            model_input = pd.DataFrame({name: values.tolist() for name, values in model_input.items()})
        elif not isinstance(model_input, pd.DataFrame):
            model_input = [model_input] if isinstance(model_input, dict) else list(model_input)
        try:
            return self.decider.decide(model_input)
        except ValueError as error:
            raise BadRequest.invalid_parameter_value(str(error)) from error

    def _is_by_column(self, given: dict[str, Any]) -> bool:
        """MLflow's server turns `instances` into an array for each column, with one more axis than a request's."""
        return any(
            given[field["path"][0]].ndim > sum(isinstance(key, int) for key in field["path"])
            for field in self.decider.layout["state"]
            if isinstance(given.get(field["path"][0]), np.ndarray) and not field.get("member")
        )


set_model(Policy())
