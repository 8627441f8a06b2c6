"""Copies of earlier models under `output`, where every worker can read them, also while MLflow is down."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from pipeline.console import console
from pipeline.errors import InputError
from pipeline.export.model import Model, is_whole
from pipeline.locations import in_mlflow, locate
from pipeline.storage import Location, atomically, key_of, read_record, write_json
from pipeline.tracking.models import downloaded
from pipeline.tracking.registry import Registry, Version
from pipeline.tracking.store import Store, Unavailable


class Shelf:
    def __init__(self, store: Store) -> None:
        self.store, self.output = store, store.config.output
        self._seen = self.output / "champion.json"

    def champion(self) -> Version | None:
        """The registry's. It is noted for `last_seen`, so hold the lock."""
        champion = Registry(self.store).champion()
        record = {"registry": [self.store.shown, self.store.name], "champion": champion and asdict(champion)}
        if read_record(self._seen) != record:
            write_json(self._seen, record)
        return champion

    def last_seen(self, outage: Unavailable) -> Version | None:
        """The champion during an outage. A server that has never answered is more likely a wrong URI."""
        record = read_record(self._seen)
        if not record or record["registry"] != [self.store.shown, self.store.name]:
            raise InputError(str(outage)) from None
        console.print(f"warning: {outage}. Going on with the champion that it last named.")
        return version_in(record)

    def place_of(self, version: Version) -> Location:
        return self.output / "models" / key_of(version.run_id, version.model)

    def model_of(self, version: Version) -> Model:
        if not is_whole(self.place_of(version)):
            self.store.patiently(lambda: self._copy(version.model, self.place_of(version)))
        return Model(self.place_of(version))

    def fetch(self, reference: str) -> Model:
        """What a reference names now."""
        return self.store.patiently(lambda: self._copy(reference))

    def _copy(self, reference: str, place: Location | None = None) -> Model:
        with self._opened(reference) as model:
            place = place or self.output / "models" / key_of(model.description["version"], model.digest)
            if not is_whole(place):
                with atomically(place) as draft:
                    shutil.copytree(model.folder, draft)
        return Model(place)

    @contextmanager
    def _opened(self, reference: str) -> Iterator[Model]:
        if in_mlflow(reference):
            with downloaded(reference, self.store.uri) as folder:
                yield Model(folder)
        else:
            yield Model(locate(reference))


def version_in(record: dict[str, Any]) -> Version | None:
    return Version(**record["champion"]) if record["champion"] else None
