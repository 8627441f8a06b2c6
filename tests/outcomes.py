"""Checks on finished runs."""

import mlflow

from pipeline.demo import simulator
from pipeline.export.model import Model
from pipeline.locations import locate
from pipeline.serving.decider import Decider
from tests.support import close


def assert_same_run(found, wanted, client):
    """The same policy, exactly; the same estimates; and in `client`, the same curves with no point lost or repeated."""
    (ours,), (theirs,) = found["policies"], wanted["policies"]
    models = [Model(locate(policy["model"])) for policy in (ours, theirs)]
    served = [[d["probabilities"] for d in Decider(model.folder).decide(simulator.requests())] for model in models]
    assert served[0] == served[1]
    for key in ("estimate", "gain"):
        close(list(ours[key].values()), list(theirs[key].values()), rtol=1e-4)
    for curve in ("loss/q", "heldout_loss/q"):
        kept = sorted(client.get_metric_history(ours["run_id"], curve), key=lambda point: point.step)
        calm = mlflow.MlflowClient(wanted["tracking_uri"]).get_metric_history(theirs["run_id"], curve)
        assert [(point.step, point.value) for point in kept] == [(point.step, point.value) for point in calm] != []


def files_holding(folder, *secrets):
    files = (file for file in folder.rglob("*") if file.is_file())
    return [file for file in files if any(secret.encode() in file.read_bytes() for secret in secrets)]
