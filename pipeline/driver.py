"""What the commands do. A repeat must return quickly, so Ray and the stages are imported when there is work."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from pipeline.config import Config
from pipeline.console import console, stage
from pipeline.data.files import dataset_folder
from pipeline.data.reader import Dataset
from pipeline.data.summary import describe
from pipeline.errors import Blocked, Damaged, PipelineError, is_full_disk
from pipeline.operations.history import Entry, recent_runs
from pipeline.operations.lock import locked
from pipeline.operations.retention import Retention
from pipeline.operations.webhook import notify
from pipeline.processes import interruptible
from pipeline.secrets import redact
from pipeline.stages.preprocess import preprocess, stored_dataset
from pipeline.stages.promote import is_backfill
from pipeline.stages.record import Record
from pipeline.stages.shelf import Shelf
from pipeline.stages.standing import delivered
from pipeline.storage import Location, key_of, read_record
from pipeline.tracking.registry import Registry, Version, named
from pipeline.tracking.store import Store, Unavailable

Stage = Literal["preprocess", "train", "evaluate", "promote"]
Result = dict[str, Any]
T = TypeVar("T")
_MOST_REPAIRS = 5


def run(config: Config, until: Stage = "promote") -> Result:
    result: Result = {}
    try:
        with locked(config.output) as confirm_lock:
            entry = Entry(config, until)
            try:
                with interruptible():
                    result = _Command(config, until, entry, confirm_lock).run()
            except BaseException as error:
                result = _failure(error)
                raise
            finally:
                if result.get("outcome") != "unchanged":
                    entry.write(result)
    except BaseException as error:
        result = _failure(error)
        if is_full_disk(error):
            raise PipelineError(result["reason"]) from None
        raise
    finally:
        if until == "promote":
            notify(config, result)
    return result


def _failure(error: BaseException) -> Result:
    if isinstance(error, KeyboardInterrupt):
        return {"outcome": "interrupted", "reason": "The same command resumes it."}
    if is_full_disk(error):
        reason = "a disk is full: that of the output, or of TMPDIR. Make room, and the same command resumes."
    else:
        reason = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
    return {"outcome": "failed", "reason": redact(reason)[:1000]}


def _repairing(work: Callable[[], T]) -> T:
    """What is found damaged is no longer taken for stored, so the same work makes it again."""
    for _ in range(_MOST_REPAIRS):
        try:
            return work()
        except Damaged as error:
            console.print(f"warning: {str(error).partition(' Run again')[0]} Making it again.")
    return work()


class _Command:
    """One call of `run`, which holds the lock."""

    def __init__(self, config: Config, until: Stage, entry: Entry, confirm_lock: Callable[[], None]) -> None:
        self.config, self.until, self.entry, self.confirm_lock = config, until, entry, confirm_lock
        self.seconds = dict.fromkeys(("preprocess", "train", "evaluate"), 0.0)

    def run(self) -> Result:
        if self.until != "preprocess":
            with Store(self.config).session() as store:
                return self._night(store)
        try:
            data = dataset_folder(self.config)
            self.entry.write({"outcome": "running"})
            dataset = _repairing(lambda: self._dataset(data, Retention(self.config, data.name)))
        except Blocked as why:
            return self._blocked(why)
        return {"dataset": describe(dataset), "seconds": self.seconds}

    def _night(self, store: Store) -> Result:
        config, shelf = self.config, Shelf(store)
        try:
            with store.explained():
                champion = shelf.champion()
        except Unavailable as outage:
            champion = shelf.last_seen(outage)
        try:
            data = dataset_folder(config)
        except Blocked as why:
            with Record(store, config.output / "results" / key_of(config.substance, store.shown)) as record:
                return self._blocked(why, record, champion)
        models = {policy.name: shelf.fetch(policy.model) for policy in config.evaluate.policies if policy.model}
        versions = [model.description["version"] for model in models.values()]
        folder = config.output / "results" / key_of(data.name, config.substance, store.shown, versions)
        if (earlier := read_record(folder / "result.json")) and self._still_stands(earlier, store, champion):
            reason = (
                f"Nothing has changed since an earlier run, whose outcome was {earlier['outcome']}: {earlier['reason']}"
            )
            now = {"champion": named(champion), "seconds": self.seconds}
            return earlier | now | {"outcome": "unchanged", "reason": reason, "promoted": False}

        from pipeline.cluster.workers import Cluster
        from pipeline.night import Night

        self.entry.write({"outcome": "running"})
        retention = Retention(config, data.name)
        retention.note(model.source for model in models.values())
        with (
            Record(store, folder) as record,
            Cluster(config.train.workers, config.output / "diagnostics" / "ray", config) as cluster,
        ):
            cluster.prepare()
            night = Night(record, cluster, retention, models, champion, self.seconds, self.confirm_lock)
            try:
                result = _repairing(lambda: night.go(self._dataset(data, retention), self.until))
            except Blocked as why:
                return self._blocked(why, record, champion)
        if config.nightly.keep:
            with suppress(Unavailable), store.explained():  # Then the next run does it.
                retention.clear(version.model for version in Registry(store).versions())
        return result

    def _still_stands(self, earlier: Result, store: Store, champion: Version | None) -> bool:
        """A finished run is repeated only to challenge a champion that another run has made since."""
        its_own = [earlier[key]["version"] for key in ("champion", "challenger") if earlier.get(key)]
        if not champion or champion.number in its_own or is_backfill(self.config, champion):
            return True
        versions = store.patiently(Registry(store).versions)
        return any(version.rolled_back and version.number in its_own for version in versions)

    def _dataset(self, folder: Location, retention: Retention) -> Dataset:
        retention.note([folder])
        if not (dataset := stored_dataset(folder)):
            with stage("preprocess", self.seconds), retention.noting_leftovers(folder.parent):
                dataset = preprocess(self.config, folder)
        retention.note(dataset.folders)
        return dataset

    def _blocked(self, why: Blocked, record: Record | None = None, champion: Version | None = None) -> Result:
        result: Result = dict.fromkeys(("dataset", "tracking_uri", "run_id", "report", "logged", "chosen"))
        result |= {"outcome": "blocked", "reason": redact(str(why)), "promoted": False, "policies": []}
        result |= {"champion": named(champion), "seconds": self.seconds}
        if record:
            result["dataset"] = describe(record.dataset) if record.dataset else None
            with suppress(Unavailable), record.store.explained():  # An outage must not hide the verdict.
                result |= {"tracking_uri": record.store.shown, "run_id": record.run.id}
                record.finish(result)
        return result


def collect(simulator: str, folder: Path, model: Path | None, episodes: int, seed: int, workers: int) -> Result:
    from pipeline.cluster.workers import Cluster
    from pipeline.rollouts import Rollouts
    from pipeline.stages import simulate

    with Cluster(workers, folder / "_ray") as cluster, stage("collect", {}):
        return simulate.collect(Rollouts(simulator, model, episodes, seed), folder.absolute(), cluster.map)


def approve(config: Config, version: int) -> Result:
    with locked(config.output), Store(config).session() as store:
        return {"champion": named(Registry(store).approve(version))}


def rollback(config: Config) -> Result:
    """It takes no lock, since it cannot wait for a run. That run then refuses to promote."""
    with Store(config).session() as store:
        deposed, champion = Registry(store).roll_back()
        return {"champion": named(champion), "rolled_back": named(deposed)}


def status(config: Config) -> Result:
    store, runs = Store(config), recent_runs(config.output)
    try:
        with store.session():
            registry = Registry(store)
            champion, challenger, past = registry.champion(), registry.challenger(), delivered(registry)
    except Unavailable as outage:  # That may be just what `runs` has to tell.
        champion, challenger, past = Shelf(store).last_seen(outage), None, []
    return {"champion": named(champion), "challenger": named(challenger), "delivered": past, "runs": runs}
