"""Logs to a dataset. Spark is imported only when there is something to build."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Self

from pipeline.config import Config
from pipeline.console import console, stage
from pipeline.data.files import dataset_folder
from pipeline.data.reader import MANIFEST, Dataset, is_intact
from pipeline.data.summary import describe, in_words
from pipeline.errors import Damaged, PipelineError
from pipeline.operations.retention import Retention
from pipeline.storage import Location, remove, write_json

if TYPE_CHECKING:
    from pipeline.data.launch import Launch


class Preparation(ExitStack):
    """A run's dataset. If it has to be built, Spark starts on entering, while the rest of the stack does."""

    def __init__(self, config: Config, seconds: dict[str, float]) -> None:
        super().__init__()
        self.config, self.seconds = config, seconds
        self._launch: Launch | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack, suppress(PipelineError):  # It comes up again, in its turn.
            if all(source.path for source in self.config.logs.sources.values()) and not self._seems_stored():
                from pipeline.data.launch import Launch

                self._launch = stack.enter_context(Launch.of(self.config))
                self._launch.begin()
                self.push(stack.pop_all())
        return self

    def _seems_stored(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @cached_property
    def folder(self) -> Location:
        return dataset_folder(self.config)

    @cached_property
    def retention(self) -> Retention:
        return Retention(self.config, self.folder.name)

    def dataset(self) -> Dataset:
        self.retention.note([self.folder])
        if not (dataset := stored_dataset(self.folder)):
            with stage("preprocess", self.seconds):
                dataset = preprocess(self.config, self.folder, self._launch, self.retention.note)
            console.print(in_words(describe(dataset)))
        self.retention.note(dataset.folders)
        return dataset


def stored_dataset(folder: Location) -> Dataset | None:
    try:
        dataset = Dataset.open(folder)
    except (FileNotFoundError, Damaged):
        return None
    segments = all((folder.parent / name / MANIFEST).exists() for name in dataset.manifest.segments)
    return dataset if segments and is_intact(folder, dataset.manifest.parts) else None


def preprocess(
    config: Config,
    folder: Location,
    launch: "Launch | None" = None,
    note: Callable[[Iterable[Location]], None] = lambda _: None,
) -> Dataset:
    """`note` is told of any other folders before they are made."""
    from pipeline.data.dataset import build
    from pipeline.data.launch import Launch
    from pipeline.data.spark import spark_session
    from pipeline.data.statistics import with_features

    remove(folder)
    try:
        with spark_session(launch or Launch.of(config)) as spark:
            manifest = build(spark, config, folder, note)
        write_json(folder / MANIFEST, asdict(with_features(Dataset(folder, manifest), config.features)))
    except BaseException:
        remove(folder)
        raise
    return Dataset.open(folder)
