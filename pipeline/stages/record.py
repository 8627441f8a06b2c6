"""MLflow's copy of a run. Workers write to storage and this passes it on, so an outage loses and stops nothing."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from uuid import NAMESPACE_URL, uuid5

from pipeline.errors import PipelineError
from pipeline.locations import locate
from pipeline.secrets import redact, redacted
from pipeline.storage import Location, read_record
from pipeline.tracking.registry import Version, label
from pipeline.tracking.runs import Run, code_version, tagged
from pipeline.tracking.store import Store, Unavailable

if TYPE_CHECKING:
    from pipeline.data.reader import Dataset
    from pipeline.stages.plan import Job


class Record:
    """A run with a child for each candidate. If the block fails, so do they."""

    def __init__(self, store: Store, folder: Location) -> None:
        self.store, self.config, self.folder = store, store.config, folder
        self.children: dict[str, Run] = {}
        self._run: Run | None = None
        self.dataset: Dataset | None = None
        self._jobs: list[Job] = []
        self._done: set[object] = set()
        # Only the holder of the lock writes runs with this tag. `key_of` would change with the code.
        self._owner = uuid5(NAMESPACE_URL, str(self.config.output)).hex

    def __enter__(self) -> Self:
        self.try_sync()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error:
            with suppress(PipelineError, OSError), self.store.explained():  # The first error is the one to show.
                for run in filter(None, (self._run, *self.children.values())):
                    run.tags(error=redact(str(error) or type(error).__name__))
                    run.end("FAILED")
                self._send_curves()

    @property
    def run(self) -> Run:
        if self._run is None:
            self._close_abandoned()
            name = str(self.config.date or time.strftime("%Y-%m-%d %H:%M:%S"))
            tags = {**code_version(), "owner": self._owner}
            self._run = Run.resume_or_start(self.store, self.folder / "run.json", name, tags)
        return self._run

    def follow(self, dataset: "Dataset", jobs: list["Job"]) -> None:
        self.dataset, self._jobs = dataset, jobs
        self._done.discard("dataset")

    def sync(self) -> None:
        run, dataset = self.run, self.dataset
        if "config" not in self._done:
            settings = redacted(self.config.substance)
            run.record("config.yaml", settings)
            run.params(settings)
            self._done.add("config")
        if dataset and "dataset" not in self._done:
            for index, job in enumerate(self._jobs):
                tags = {"mlflow.parentRunId": run.id, "owner": self._owner, "progress": str(job.progress)}
                child = Run.resume_or_start(self.store, self.folder / f"run-{index}.json", job.name, tags)
                self.children[job.name] = child
                child.params({"algorithm": job.algorithm, **asdict(job.settings), **asdict(job.schedule)})
            for each in (run, *self.children.values()):
                each.dataset(self.config.name, dataset.folder, dataset.manifest.counts)
            self._done.add("dataset")
        self._send_curves()

    def try_sync(self) -> None:
        with suppress(Unavailable), self.store.explained():
            self.sync()

    @contextmanager
    def live(self, show: Callable[[str, int], None]) -> Iterator[None]:
        """Pass progress on every second while the block runs. A failure ends that, but not the training."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(1):
                for job in self._jobs:
                    show(job.name, (read_record(job.progress) or {}).get("step", 0))
                self.try_sync()

        with ThreadPoolExecutor(1) as thread:
            thread.submit(repeat)
            try:
                yield
            finally:
                done.set()

    def attempt(self, champion: Version | None, *, counts: bool) -> int:
        """How many runs have challenged this champion, this one included."""
        if counts:
            self.run.tags(challenged=label(champion))
        return 1 + sum(run.id != self.run.id for run, _ in tagged(self.store, "challenged", label(champion)))

    def finish(self, result: dict[str, Any], report: Location | None = None) -> None:
        """With whichever parts the result has."""
        self.sync()
        run, policies = self.run, [policy for policy in result["policies"] if "verdict" in policy]
        chosen: dict[str, Any] = next((policy for policy in policies if policy["name"] == result.get("chosen")), {})
        run.tags(
            **{name: result.get(name) for name in ("outcome", "chosen", "propensities")},
            **{"mlflow.note.content": result.get("reason"), "verdict": chosen.get("verdict")},
            champion=(result.get("champion") or {}).get("version"),
        )
        headline = {policy["name"]: {name: policy[name] for name in ("estimate", "gain")} for policy in policies}
        run.metrics(headline.get(chosen.get("name"), {}))  # First, as the UI lists them.
        counts = self.dataset.manifest.counts if self.dataset else None
        run.metrics(
            {"dataset": counts, "policies": headline, **{name: result.get(name) for name in ("logged", "seconds")}}
        )
        for policy in policies:
            if child := self.children.get(policy["name"]):
                child.metrics(policy)
                child.tags(verdict=policy["verdict"], reason=policy["reason"], estimator=policy["estimator"])
        if report:
            run.file(report)
        if result.get("outcome"):
            run.record("result.json", result)
        for each in (*self.children.values(), run):
            each.end("FINISHED")

    def _send_curves(self) -> None:
        for job in self._jobs:
            curves = _curves(job.progress)
            if job.name in self.children and curves and (sent := (job.name, curves[-1][0])) not in self._done:
                self.children[job.name].curves(curves)
                self._done.add(sent)

    def _close_abandoned(self) -> None:
        """Runs that were killed, or cut off from MLflow, and may never be resumed."""
        for run, tags in list(tagged(self.store, "owner", self._owner, running=True)):
            if "progress" in tags:
                run.curves(_curves(locate(tags["progress"])))
            run.end("KILLED")


def _curves(progress: Location) -> list[Any]:
    return list((read_record(progress) or {}).get("curves", ()))
