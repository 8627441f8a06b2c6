"""MLflow's view of a policy. MLflow stores this file in the model and runs it, without the package."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext


class Policy(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        folder = Path(context.artifacts["policy"])
        # Loaded by path, so that models made by different releases can share a process.
        spec = spec_from_file_location("policyloop_serving", folder / "serving.py")
        assert spec and spec.loader
        serving = module_from_spec(spec)
        spec.loader.exec_module(serving)
        self.decider = serving.Decider(folder)

    # Of the annotations that MLflow accepts, this is one that it does not enforce.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        """A decision for each row of a data frame, each dict of a list, or one dict."""
        if isinstance(model_input, pd.DataFrame):
            return self.decider.decide(model_input)
        return self.decider.decide([model_input] if isinstance(model_input, dict) else list(model_input))


set_model(Policy())
