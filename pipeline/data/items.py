"""The table of features of actions that are ids."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pyspark.sql import SparkSession

from pipeline.config import Config
from pipeline.config.logs import Logs
from pipeline.data.actions import action_names
from pipeline.data.arrays import encode, unbundled
from pipeline.data.fields import Survey
from pipeline.data.files import log_files
from pipeline.data.limits import MAX_CHOICES
from pipeline.data.sources import derived, filtered, read_source
from pipeline.data.values import Table
from pipeline.errors import require
from pipeline.schema import Field, Layout
from pipeline.serving.values import fold, text

_KEY = "logs.items"


class Items(NamedTuple):
    fields: tuple[Field, ...]
    values: dict[str, tuple[float | None, ...]]  # By action.


def read_items(spark: SparkSession, config: Config) -> Items | None:
    if not (source := config.logs.items):
        return None
    frame = read_source(spark, source, log_files(source, _KEY), _KEY)
    table = Table(filtered(derived(frame, source.derive, _KEY), source, _KEY))
    unnamed = [name for name in table.types if re.fullmatch(r"_c\d+", name)]  # As pandas' index is.
    paths = table.find_all(source.features, f"{_KEY}.features", [fold(source.key), *unnamed])
    key = table.scalar(source.key, f"{_KEY}.key").text()
    found = table.frame.where(key.isNotNull()).select(key, table.bundle(paths)).limit(MAX_CHOICES + 1).toArrow()
    require(0 < len(found) <= MAX_CHOICES, f"{_KEY} must hold 1 to {MAX_CHOICES:,} items, each with a {source.key!r}.")

    columns = unbundled(found[1].combine_chunks(), paths)
    fields = Survey(config.features.types).see(columns).fields(source.features, source.day_first)
    require(bool(fields), f"{_KEY}.features: these columns hold no values.")
    matrix = encode(columns, fields, len(found))
    require(not np.isinf(matrix).any(), f"{_KEY}: a feature is infinite.")
    values: dict[str, tuple[float | None, ...]] = {}
    for name, row in zip(map(text, found[0].to_pylist()), matrix.tolist(), strict=True):
        item = tuple(None if math.isnan(value) else value for value in row)
        require(values.setdefault(str(name), item) == item, f"{_KEY}: two different rows have the key {name!r}.")
    return Items(fields, values)


def with_items(layout: Layout, logs: Logs, items: Items | None) -> Layout:
    """Every item is an action, logged or not."""
    if items is None:
        return layout
    require(
        not items.values.keys().isdisjoint(layout.actions),
        f"{_KEY}.key: no action is in the table. It has keys such as {next(iter(items.values))!r}, "
        f"and the logs have actions such as {layout.actions[0]!r}.",
    )
    names, unknown = action_names(logs, {*layout.actions, *items.values}), (None,) * len(items.fields)
    described = tuple(items.values.get(name, unknown) for name in names)
    return replace(layout, actions=names, choices=len(names), action_fields=items.fields, items=described)
