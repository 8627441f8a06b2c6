"""MLflow's runs. Everything here is safe to repeat."""

import json
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType

import pipeline
from pipeline.storage import Location, code_digest, local_copy, read_record, write_json
from pipeline.tracking.store import Store, every, flat, key

Points = Sequence[tuple[int, Mapping[str, float]]]


class Run:
    def __init__(self, store: Store, run_id: str) -> None:
        self.client, self.id = store.client, run_id

    @classmethod
    def resume_or_start(cls, store: Store, record: Location, name: str, tags: dict[str, str]) -> "Run":
        """`record` is where its id is kept."""
        run_id = (read_record(record) or {}).get("run_id")
        earlier = run_id and store.client.search_runs([store.experiment], f"attributes.run_id = '{run_id}'")
        if earlier:
            store.client.update_run(str(run_id), "RUNNING")
            if "error" in earlier[0].data.tags:
                store.client.delete_tag(str(run_id), "error")
        else:
            run_id = store.client.create_run(store.experiment, run_name=name, tags=tags).info.run_id
            write_json(record, {"run_id": run_id})
        return cls(store, str(run_id))

    def end(self, status: str) -> None:
        self.client.set_terminated(self.id, status)

    def params(self, values: Mapping[str, Any]) -> None:
        present = self.client.get_run(self.id).data.params  # MLflow refuses to change one.
        self.client.log_batch(
            self.id, params=[Param(k, str(v)[:5000]) for k, v in dict(flat(values)).items() if k not in present]
        )

    def tags(self, **values: object) -> None:
        tags = [RunTag(name, str(value)[:5000]) for name, value in values.items() if value is not None]
        self.client.log_batch(self.id, tags=tags)

    def metrics(self, values: Mapping[str, Any]) -> None:
        """Every number in a nested mapping."""
        present = self.client.get_run(self.id).data.metrics
        self._log([(0, {k: v for k, v in flat(values) if type(v) in (int, float) and present.get(k) != v})])

    def curves(self, points: Points) -> None:
        """Those that it does not have yet."""
        last = self.client.get_run(self.id).data.metrics.get("step", 0)
        self._log([(step, {**point, "step": step}) for step, point in points if step > last])

    def _log(self, points: Points) -> None:
        now = int(1000 * time.time())
        self.client.log_batch(
            self.id, [Metric(key(k), v, now, step) for step, point in points for k, v in point.items()]
        )

    def dataset(self, name: str, folder: Location, profile: Mapping[str, int]) -> None:
        kind, source = "local" if isinstance(folder, Path) else folder.protocol, json.dumps({"uri": str(folder)})
        dataset = Dataset(name, folder.name, kind, source, profile=json.dumps(profile))
        self.client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])

    def file(self, path: Location) -> None:
        with local_copy(path) as file:
            self.client.log_artifact(self.id, str(file))

    def record(self, name: str, values: dict[str, Any]) -> None:
        """As JSON or YAML, by the name's ending."""
        self.client.log_dict(self.id, values, name)

    def model(self, folder: Location) -> None:
        if "model_logged" not in self.client.get_run(self.id).data.tags:
            with local_copy(folder) as copy:
                self.client.log_artifacts(self.id, str(copy), "model")
            self.tags(model_logged=True)


def tagged(store: Store, name: str, value: str, *, running: bool = False) -> Iterator[tuple[Run, Mapping[str, str]]]:
    """The runs with this tag, deleted ones too, and all their tags."""
    condition = f"tags.{name} = '{value}'" + " and attributes.status = 'RUNNING'" * running
    view = ViewType.ACTIVE_ONLY if running else ViewType.ALL
    for found in every(partial(store.client.search_runs, [store.experiment], condition, view)):
        yield Run(store, found.info.run_id), found.data.tags


def code_version() -> dict[str, str]:
    tags = {"code_version": f"{pipeline.__version__}+{code_digest()}", "mlflow.source.name": "policyloop"}
    checkout = Path(pipeline.__file__).parents[1]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            head = subprocess.run(
                ["git", "rev-parse", "HEAD"], cwd=checkout, capture_output=True, text=True, check=True
            )
            tags["mlflow.source.git.commit"] = head.stdout.strip()
    return tags
