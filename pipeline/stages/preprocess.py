"""Logs to a dataset. Spark is imported only when there is something to build."""

from dataclasses import asdict

from pipeline.config import Config
from pipeline.console import console
from pipeline.data.files import dataset_folder
from pipeline.data.reader import MANIFEST, Dataset, is_intact
from pipeline.data.summary import describe, in_words
from pipeline.errors import Damaged
from pipeline.storage import Location, remove, write_json

__all__ = ["dataset_folder", "preprocess", "stored_dataset"]


def stored_dataset(folder: Location) -> Dataset | None:
    try:
        dataset = Dataset.open(folder)
    except (FileNotFoundError, Damaged):
        return None
    segments = all((folder.parent / name / MANIFEST).exists() for name in dataset.manifest.segments)
    return dataset if segments and is_intact(folder, dataset.manifest.parts) else None


def preprocess(config: Config, folder: Location, *, quiet: bool = False) -> Dataset:
    from pipeline.data.dataset import build
    from pipeline.data.spark import spark_for
    from pipeline.data.statistics import with_features

    remove(folder)
    try:
        with spark_for(config) as spark:
            manifest = build(spark, config, folder)
        write_json(folder / MANIFEST, asdict(with_features(Dataset(folder, manifest), config.features)))
    except BaseException:
        remove(folder)
        raise
    dataset = Dataset.open(folder)
    if not quiet:
        console.print(in_words(describe(dataset)))
    return dataset
