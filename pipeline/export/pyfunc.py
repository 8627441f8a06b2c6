"""MLflow's view of a policy. MLflow stores this file in the model and runs it, without the package."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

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

    # MLflow would enforce an annotation of `model_input`, and requests are as free in form as logs are.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """A decision for each row of a data frame, each dict of a list, or one dict."""
        if isinstance(model_input, pd.DataFrame):
            model_input = model_input.to_dict("records")
        return self.decider.decide([model_input] if isinstance(model_input, dict) else list(model_input))


set_model(Policy())
