"""The table of features of actions that are ids."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

from pyspark.sql import SparkSession

from pipeline.config.logs import Logs
from pipeline.data.fields import stored, survey
from pipeline.data.logs import read_logs
from pipeline.data.values import Table
from pipeline.schema import Field


def read_items(
    spark: SparkSession, logs: Logs, types: Mapping[str, str]
) -> tuple[tuple[Field, ...], dict[str, tuple[float | None, ...]]]:
    assert logs.items
    table = Table(read_logs(spark, logs.model_copy(update={"path": logs.items.path, "derive": {}, "format": None})))
    key = table.find(logs.items.key, "logs.items.key")
    paths = [(c,) for c in table.types if (c,) != key and any(fnmatchcase(c, name) for name in logs.items.features)]
    fields = survey(table, paths, types)
    rows = table.frame.select(table.at(key).text(), *(stored(table.at(f.path), f) for f in fields)).collect()
    return fields, {name: tuple(None if math.isnan(x) else x for x in values) for name, *values in rows}
