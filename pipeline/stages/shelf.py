"""Copies of earlier models under `output`, where every worker can read them, also while MLflow is down."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.export.model import Model, is_whole
from pipeline.locations import in_mlflow, locate
from pipeline.storage import Location, atomically, key_of
from pipeline.tracking.models import downloaded
from pipeline.tracking.registry import Version
from pipeline.tracking.store import Store


class Shelf:
    def __init__(self, store: Store) -> None:
        self.store, self.output = store, store.config.output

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
