"""A run that goes past preprocessing, and so is tracked. A repeat returns before torch or Ray is imported."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from pipeline.data.summary import describe
from pipeline.errors import Blocked
from pipeline.operations.history import Entry
from pipeline.stages.champion import current_champion, last_seen
from pipeline.stages.preprocess import Preparation
from pipeline.stages.promote import is_backfill
from pipeline.stages.record import Record
from pipeline.stages.setbacks import Result, blocked, repairing
from pipeline.storage import key_of, read_record
from pipeline.tracking.registry import Registry, Version, named
from pipeline.tracking.store import Store, Unavailable

if TYPE_CHECKING:
    from pipeline.export.model import Model


def run(data: Preparation, until: str, entry: Entry, confirm_lock: Callable[[], None]) -> Result:
    with Store(data.config).session() as store:
        return _run(store, data, until, entry, confirm_lock)


def _run(store: Store, data: Preparation, until: str, entry: Entry, confirm_lock: Callable[[], None]) -> Result:
    config = data.config
    try:
        with store.explained():
            champion = current_champion(store)
    except Unavailable as outage:
        champion = last_seen(store, outage)
    try:
        dataset = data.folder.name
    except Blocked as why:
        with Record(store, config.output / "results" / key_of(config.substance, store.shown)) as record:
            return _recorded(blocked(why, data.seconds), record, champion)
    models = {policy.name: _fetched(store, policy.model) for policy in config.evaluate.policies if policy.model}
    versions = [model.description["version"] for model in models.values()]
    folder = config.output / "results" / key_of(dataset, config.substance, store.shown, versions)
    if (earlier := read_record(folder / "result.json")) and _still_stands(earlier, store, champion):
        reason = (
            f"Nothing has changed since an earlier run, whose outcome was {earlier['outcome']}: {earlier['reason']}"
        )
        now = {"champion": named(champion), "seconds": data.seconds}
        return earlier | now | {"outcome": "unchanged", "reason": reason, "promoted": False}

    from pipeline.cluster.workers import Cluster
    from pipeline.night import Night

    entry.write({"outcome": "running"})
    data.retention.note(model.source for model in models.values())
    with (
        Record(store, folder) as record,
        Cluster(config.train.workers, config.output / "diagnostics" / "ray", config) as cluster,
    ):
        cluster.prepare()
        night = Night(record, cluster, data.retention, models, champion, data.seconds, confirm_lock)
        try:
            result = repairing(lambda: night.go(data.dataset(), until))
        except Blocked as why:
            return _recorded(blocked(why, data.seconds), record, champion)
    if config.nightly.keep:
        with suppress(Unavailable), store.explained():  # Then the next run does it.
            data.retention.clear(version.model for version in Registry(store).versions())
    return result


def _fetched(store: Store, reference: str) -> "Model":
    from pipeline.stages.shelf import Shelf

    return Shelf(store).fetch(reference)


def _still_stands(earlier: Result, store: Store, champion: Version | None) -> bool:
    """A finished run is repeated only to challenge a champion that another run has made since."""
    its_own = [earlier[key]["version"] for key in ("champion", "challenger") if earlier.get(key)]
    if not champion or champion.number in its_own or is_backfill(store.config, champion):
        return True
    versions = store.patiently(Registry(store).versions)
    return any(version.rolled_back and version.number in its_own for version in versions)


def _recorded(result: Result, record: Record, champion: Version | None) -> Result:
    result |= {"champion": named(champion), "dataset": describe(record.dataset) if record.dataset else None}
    with suppress(Unavailable), record.store.explained():  # An outage must not hide the verdict.
        result |= {"tracking_uri": record.store.shown, "run_id": record.run.id}
        record.finish(result)
    return result
