"""Who the champion is, also while MLflow is down."""

from dataclasses import asdict
from typing import Any

from pipeline.console import console
from pipeline.errors import InputError
from pipeline.storage import read_record, write_json
from pipeline.tracking.registry import Registry, Version
from pipeline.tracking.store import Store, Unavailable

_SEEN = "champion.json"


def current_champion(store: Store) -> Version | None:
    """The registry's. It is noted for `last_seen`, so hold the lock."""
    champion, path = Registry(store).champion(), store.config.output / _SEEN
    record = {"registry": [store.shown, store.name], "champion": champion and asdict(champion)}
    if read_record(path) != record:
        write_json(path, record)
    return champion


def last_seen(store: Store, outage: Unavailable) -> Version | None:
    """The champion during an outage. A server that has never answered is more likely a wrong URI."""
    record = read_record(store.config.output / _SEEN)
    if not record or record["registry"] != [store.shown, store.name]:
        raise InputError(str(outage)) from None
    console.print(f"warning: {outage}. Going on with the champion that it last named.")
    return version_in(record)


def version_in(record: dict[str, Any]) -> Version | None:
    return Version(**record["champion"]) if record["champion"] else None
