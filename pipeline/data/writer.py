"""Episodes to a Petastorm dataset: one file, and one row group, per part."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from petastorm.etl.dataset_metadata import materialize_dataset
from petastorm.unischema import Unischema, UnischemaField
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.data.episodes import Partitioning
from pipeline.schema import Layout

_COLUMNS = [
    "episode",
    "sequence_number",
    "ordinal",
    "time_since_first",
    "time_diff",
    "draw",
    "state",
    "picture",
    "action",
    "acted",
    "allowed",
    "candidates",
    "propensity",
    "reward",
    "metric_",
    "ending",
    "segment",
    "made_by",
    "continued",
    "policy_",
]
_NUMPY = {
    "string": np.str_,
    "binary": np.bytes_,
    "boolean": np.bool_,
    "tinyint": np.int8,
    "int": np.int32,
    "bigint": np.int64,
    "float": np.float32,
    "double": np.float64,
}


def part_name(index: int, parts: Partitioning) -> str:
    return f"{'heldout' if index < parts.heldout else 'train'}-{index:06d}.parquet"


@contextmanager
def writing(episodes: DataFrame, layout: Layout, parts: Partitioning, folder: Path) -> Iterator[None]:
    """Writes the accepted rows on entry and Petastorm's metadata on exit, so the block may still refuse."""
    names = [name for name in episodes.columns if name.rstrip("0123456789") in _COLUMNS]
    accepted = episodes.where(F.col("rejected").isNull()).select("part", *names)
    lengths = {
        "state": len(layout.state),
        "action": len(layout.action_fields),
        "candidates": layout.choices * len(layout.action_fields),
    }
    fields = []
    for name in names:
        kind = accepted.schema[name].dataType
        shape: tuple[int, ...] = ()
        if isinstance(kind, T.ArrayType):
            kind, shape = kind.elementType, (lengths.get(name, layout.choices),)
        fields.append(UnischemaField(name, _NUMPY[kind.simpleString()], shape, None, False))

    spark, url, nested = episodes.sparkSession, f"file://{folder}", folder / "_parts"
    with warnings.catch_warnings(action="ignore"), materialize_dataset(spark, url, Unischema("Steps", fields)):
        options = {
            "parquet.block.size": str(1 << 30),  # Spark would otherwise cut row groups through episodes.
            "parquet.block.size.row.check.min": "1000",
            **{f"parquet.enable.dictionary#{name}.list.element": "false" for name in ("state", "candidates")},
        }
        accepted.write.options(**options).partitionBy("part").parquet(f"file://{nested}")
        for directory in nested.glob("part=*"):
            (file,) = directory.glob("*.parquet")
            file.rename(folder / part_name(int(directory.name.removeprefix("part=")), parts))
        shutil.rmtree(nested)
        yield
