"""Steps to Petastorm datasets, with one shuffle and one sort.

Each episode has a `draw` in [0, 1), a hash of its id that ignores the run's seed. Episodes whose draw is
below the held-out share are held out. Parts are ranges of draws, so a dataset is one sequence in a
random order that depends neither on the order of the logs nor on how they were split into files.
"""

import json
import math
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from pipeline.config import Config
from pipeline.data.frames import batches_of_known_width, gathered
from pipeline.data.items import Items
from pipeline.data.parts import Slot, write_parts
from pipeline.data.steps import Steps, to_steps
from pipeline.data.tally import Tally
from pipeline.data.values import literal
from pipeline.schema import Layout, Part
from pipeline.storage import Location, remove

_SALT = "policyloop split 1"  # Changing it would let a stored model be judged on its training episodes.
_DRAW_BITS = 53
_PART_BYTES = 32 << 20
_WORTH_A_GLANCE = 200_000  # Rows times columns.


class Target(NamedTuple):
    folder: Location
    rows: int  # About how many it will get.


@dataclass
class Segment:
    """A Petastorm dataset: all of the logs, or with `logs.time` the episodes that begin on one day."""

    layout: Layout
    timed: bool
    parts: list[Part] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


def episode_hash(name: Column) -> Column:
    return F.xxhash64(F.lit(_SALT), name)


def write(frame: DataFrame, config: Config, items: Items | None, targets: Sequence[Target]) -> list[Segment]:
    """With `logs.time`, a row's column `TARGET` says which it belongs to."""
    glance = sum(target.rows for target in targets) * len(frame.columns) > _WORTH_A_GLANCE
    segments = _write(to_steps(frame, config, items, glance=glance), targets, config.holdout)
    return segments or _write(to_steps(frame, config, items, glance=False), targets, config.holdout)


def _write(steps: Steps, targets: Sequence[Target], holdout: float) -> list[Segment]:
    """Empty if the recipe presumed too much."""
    slots: list[Slot] = []
    owners: list[int] = []
    plans = []
    for index, (folder, rows) in enumerate(targets):
        remove(folder)
        parts = rows * steps.recipe.row_bytes / _PART_BYTES
        heldout, training = math.ceil(parts * holdout), math.ceil(parts * (1 - holdout))
        plans.append([len(slots), heldout, training])
        for number in range(heldout + training):
            slots.append(
                Slot(str(folder), f"{'heldout' if number < heldout else 'train'}-{number:06d}", number < heldout)
            )
            owners.append(index)

    plan, draw = literal(plans, "array<array<int>>")[F.col("target")], F.col("draw")
    held = F.floor(draw * plan[1] / (holdout or 1))
    later = plan[1] + F.floor((draw - holdout) * plan[2] / (1 - holdout or 1))
    slot = plan[0] + F.when(draw < holdout, F.least(held, plan[1] - 1)).otherwise(F.least(later, plan[1] + plan[2] - 1))
    bits = F.shiftrightunsigned(episode_hash(F.col("episode")), 64 - _DRAW_BITS)
    frame = steps.frame.withColumn("draw", bits / (1 << _DRAW_BITS)).withColumn("slot", slot)
    size = sum(target.rows for target in targets) * steps.recipe.row_bytes
    # Spark only groups the rows. Arrow sorts each part's several times faster.
    frame = frame.repartition(math.ceil(size / _PART_BYTES), "slot").sortWithinPartitions("slot")

    segments = [Segment(steps.recipe.layout, steps.recipe.timed) for _ in targets]
    with batches_of_known_width(frame.sparkSession, steps.recipe.row_bytes):
        found = gathered(frame, partial(write_parts, recipe=steps.recipe, slots=slots))
    for written in found:
        if written is None:
            return []
        segment = segments[owners[written.slot]]
        segment.parts += filter(None, [written.part])
        segment.tally.add(written.tally)
    for target, segment in zip(targets, segments, strict=True):
        segment.parts.sort(key=lambda part: part.first_draw)
        if segment.parts:
            _write_metadata(target.folder, segment.parts)
    return segments


def _write_metadata(folder: Location, parts: Sequence[Part]) -> None:
    """What `materialize_dataset` would add, without its Spark job to count row groups: each file has one."""
    with warnings.catch_warnings(action="ignore"):
        from petastorm.etl.dataset_metadata import ROW_GROUPS_PER_FILE_KEY, UNISCHEMA_KEY
        from petastorm.unischema import Unischema, UnischemaField

    with (folder / parts[0].name).open("rb") as file:
        footer = pq.read_metadata(file)
    schema, fields = footer.schema.to_arrow_schema(), []
    for index, column in enumerate(schema):
        kind, shape = column.type, tuple[int, ...]()
        if pa.types.is_list(kind):
            kind, shape = kind.value_type, (footer.row_group(0).column(index).num_values // footer.num_rows,)
        dtype = {pa.string(): np.str_, pa.binary(): np.bytes_}.get(kind) or kind.to_pandas_dtype()
        fields.append(UnischemaField(column.name, dtype, shape, None, False))
    metadata = {
        UNISCHEMA_KEY: pickle.dumps(Unischema("Steps", fields)),
        ROW_GROUPS_PER_FILE_KEY: json.dumps({part.name: 1 for part in parts}),
    }
    with (folder / "_common_metadata").open("wb") as file:
        pq.write_metadata(schema.with_metadata(metadata), file)
