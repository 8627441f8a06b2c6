"""The only home of MLflow: runs, models and the registry."""

import json
import logging
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

import pipeline
from pipeline.config import Config
from pipeline.errors import InputError, require
from pipeline.processes import environment
from pipeline.storage import atomically, code_digest, read_json, write_json

logging.getLogger("mlflow").setLevel(logging.ERROR)
logging.getLogger("alembic").setLevel(logging.ERROR)
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

_PACKAGE = Path(pipeline.__file__).parent
_NO_CHAMPION = "none"


class Champion(NamedTuple):
    version: int
    model: str  # What `predict` takes.
    candidate: str


def tracking_uri(config: Config | None) -> str:
    shared = os.environ.get("MLFLOW_TRACKING_URI")
    if config:
        return config.tracking.uri or shared or f"sqlite:///{config.output}/mlflow.db"
    require(bool(shared), "a model URI needs --config, or MLFLOW_TRACKING_URI, to say where it is registered.")
    return str(shared)


def without_credentials(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def fetch_model(reference: str, uri: str, scratch: Path) -> Path:
    """A model's folder, from a path or an MLflow URI. A download goes under `scratch`."""
    if ":/" not in reference:
        return Path(reference)
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        # MLflow resolves `models:/` by these, whatever it is passed.
        with environment(MLFLOW_TRACKING_URI=uri, MLFLOW_REGISTRY_URI=uri):
            return Path(mlflow.artifacts.download_artifacts(reference, dst_path=str(scratch)))
    except (MlflowException, OSError) as error:
        raise InputError(without_credentials(f"cannot load the model {reference}: {error}")) from None


def save_pyfunc(policy: Path, folder: Path) -> None:
    needs = [f"{name}=={version(name)}" for name in ("mlflow", "onnxruntime", "numpy", "pandas", "scipy", "pillow")]
    with atomically(folder) as draft, warnings.catch_warnings(action="ignore"):
        code = str(_PACKAGE / "export" / "pyfunc.py")
        mlflow.pyfunc.save_model(
            str(draft), python_model=code, artifacts={"policy": str(policy)}, pip_requirements=needs
        )


def serve_ui(config: Config, host: str, port: int) -> None:
    """Become the MLflow server."""
    uri = tracking_uri(config)
    require(not uri.startswith("http"), f"this config is tracked on a server: open {without_credentials(uri)}")
    Tracker(config)  # The store must exist.
    arguments = ["server", "--host", host, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    arguments += ["--default-artifact-root", (config.output / "artifacts").as_uri()]
    with environment(MLFLOW_BACKEND_STORE_URI=uri, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        os.execv(sys.executable, [sys.executable, "-m", "mlflow", *arguments])


class Run:
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self.client, self.id = client, run_id

    def params(self, values: Mapping[str, Any]) -> None:
        self.client.log_batch(
            self.id, params=[Param(_key(k), str(v)[:5000]) for k, v in _flat(values) if v is not None]
        )

    def tags(self, **values: object) -> None:
        self.client.log_batch(self.id, tags=[RunTag(key, str(value)[:5000]) for key, value in values.items()])

    def metrics(self, values: Mapping[str, Any]) -> None:
        """Every number in a nested mapping."""
        self.curves([(0, {key: value for key, value in _flat(values) if type(value) in (int, float)})])

    def curves(self, points: list[tuple[int, dict[str, float]]]) -> None:
        now = int(1000 * time.time())
        self.client.log_batch(
            self.id, [Metric(_key(k), v, now, step) for step, point in points for k, v in point.items()]
        )

    def last_step(self, key: str) -> int:
        return max((int(metric.step) for metric in self.client.get_metric_history(self.id, key)), default=0)

    def dataset(self, name: str, url: str, profile: Mapping[str, int]) -> None:
        dataset = Dataset(name, Path(url).name, "local", json.dumps({"uri": url}), profile=json.dumps(profile))
        self.client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])

    def file(self, path: Path) -> None:
        self.client.log_artifact(self.id, str(path))

    def model(self, folder: Path) -> None:
        if "model_logged" not in self.client.get_run(self.id).data.tags:
            self.client.log_artifacts(self.id, str(folder), "model")
            self.tags(model_logged=True)


class Tracker:
    def __init__(self, config: Config) -> None:
        self.config, self.name, self.uri = config, config.name, tracking_uri(config)
        config.output.mkdir(parents=True, exist_ok=True)
        try:
            self.client = MlflowClient(self.uri, self.uri)
            experiment = self.client.get_experiment_by_name(self.name)
        except MlflowException as error:
            raise InputError(without_credentials(f"cannot use MLflow at {self.uri}: {error.message:.300}")) from None
        if experiment is None:
            # A server places artifacts itself. A database would put them in ./mlruns.
            location = None if self.uri.startswith(("http", "databricks")) else (config.output / "artifacts").as_uri()
            self.experiment = self.client.create_experiment(self.name, location)
        else:
            require(
                experiment.lifecycle_stage == "active",
                f"the MLflow experiment {self.name!r} was deleted: restore it, or change name.",
            )
            self.experiment = experiment.experiment_id
        self._open: list[Run] = []

    @contextmanager
    def run(self, folder: Path) -> Iterator[Run]:
        """The run that `folder` belongs to. On leaving, it and its children are finished, or failed."""
        try:
            run = self._resume_or_start(folder / "run.json", time.strftime("%Y-%m-%d %H:%M:%S"), _code_version())
            settings = self.config.model_dump(mode="json", exclude={"tracking"})
            self.client.log_dict(run.id, settings, "config.yaml")
            run.params(settings)
            yield run
        except BaseException as error:
            with suppress(MlflowException):  # The first error is the one to show.
                for each in self._open:
                    each.tags(error=without_credentials(str(error) or type(error).__name__))
                    self.client.set_terminated(each.id, "FAILED")
            raise
        for each in self._open:
            self.client.set_terminated(each.id, "FINISHED")

    def child(self, parent: Run, folder: Path, index: int, name: str) -> Run:
        return self._resume_or_start(folder / f"run-{index}.json", name, {"mlflow.parentRunId": parent.id})

    def attempt(self, run: Run, champion: Champion | None) -> int:
        """How many runs have challenged this champion, this one included."""
        label = _label(champion)
        run.tags(challenged=label)
        count, token = 0, None
        while True:
            page = self.client.search_runs(
                [self.experiment], f"tags.challenged = '{label}'", ViewType.ALL, page_token=token
            )
            count, token = count + len(page), page.token
            if not token:
                return count

    def champion(self) -> Champion | None:
        found = self._aliased("champion")
        return self._describe(found) if found else None

    def register(
        self, child: Run, candidate: str, beaten: Champion | None, evidence: Mapping[str, Any], reason: str
    ) -> int:
        """Make a version of the child's model, unless an interrupted run already has."""
        if not self._registered():
            self.client.create_registered_model(self.name)
        tags = {
            "candidate": candidate,
            "beat_version": _label(beaten),
            **{_key(k): v for k, v in _flat(evidence) if v is not None},
        }
        earlier = self.version_of(child)
        if earlier and self.client.get_model_version(self.name, str(earlier)).tags["beat_version"] == _label(beaten):
            return earlier
        source = f"{self.client.get_run(child.id).info.artifact_uri}/model"
        return int(self.client.create_model_version(self.name, source, child.id, tags, description=reason).version)

    def version_of(self, child: Run) -> int | None:
        return max((int(v.version) for v in self.client.search_model_versions(f"run_id = '{child.id}'")), default=None)

    def set_alias(self, alias: str, number: int) -> None:
        self.client.set_registered_model_alias(self.name, alias, str(number))

    def approve(self, number: int) -> Champion:
        challenger, champion = self._aliased("challenger"), self.champion()
        if challenger is None or int(challenger.version) != number:
            waiting = f"version {challenger.version} is" if challenger else "no version is"
            raise InputError(f"version {number} of {self.name} is not the challenger: {waiting} awaiting approval.")
        require(
            challenger.tags["beat_version"] == _label(champion),
            f"the champion has changed since version {number} was judged (then: {challenger.tags['beat_version']}, "
            f"now: {_label(champion)}), so its evidence no longer holds. Run again to challenge the new one.",
        )
        self.set_alias("champion", number)
        self.client.delete_registered_model_alias(self.name, "challenger")
        return self._describe(challenger)

    def _resume_or_start(self, record: Path, name: str, tags: dict[str, str]) -> Run:
        run_id = read_json(record)["run_id"] if record.exists() else None
        if run_id and self.client.search_runs([self.experiment], f"attributes.run_id = '{run_id}'"):
            self.client.update_run(run_id, "RUNNING")
            if "error" in self.client.get_run(run_id).data.tags:
                self.client.delete_tag(run_id, "error")
        else:
            run_id = self.client.create_run(self.experiment, run_name=name, tags=tags).info.run_id
            write_json(record, {"run_id": run_id})
        self._open.append(Run(self.client, run_id))
        return self._open[-1]

    def _registered(self) -> Any:
        return next(iter(self.client.search_registered_models(f"name = '{self.name}'")), None)

    def _aliased(self, alias: str) -> ModelVersion | None:
        if not self._registered() or alias not in self.client.get_registered_model(self.name).aliases:
            return None
        return self.client.get_model_version_by_alias(self.name, alias)

    def _describe(self, found: ModelVersion) -> Champion:
        local = is_local_uri(found.source, is_tracking_or_registry_uri=False)
        model = local_file_uri_to_path(found.source) if local else f"models:/{self.name}/{found.version}"
        return Champion(int(found.version), model, found.tags.get("candidate", ""))


def _label(champion: Champion | None) -> str:
    return str(champion.version) if champion else _NO_CHAMPION


def _key(name: str) -> str:
    return re.sub(r"[^\w /-]", "_", name).replace("//", "/_")[:250].strip("/")


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _code_version() -> dict[str, str]:
    tags = {"code_version": f"{pipeline.__version__}+{code_digest()}", "mlflow.source.name": "policyloop"}
    if (_PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            head = subprocess.run(
                ["git", "rev-parse", "HEAD"], cwd=_PACKAGE, capture_output=True, text=True, check=True
            )
            tags["mlflow.source.git.commit"] = head.stdout.strip()
    return tags
