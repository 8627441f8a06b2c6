"""Log files as Arrow batches. This runs on Spark's executors, which fetch the bytes themselves."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.limits import MAX_COLUMNS, MAX_FIELDS
from pipeline.errors import require
from pipeline.export import cells
from pipeline.locations import locate
from pipeline.serving.dsjson import from_dsjson
from pipeline.serving.values import fold
from pipeline.text_files import Style, json_objects, parse_object, reading

FILE, LINE = "__file", "__line"  # Where a row came from.
_BLOCK = 8 << 20


def partition_values(url: str) -> dict[str, str | None]:
    """From the folders named `key=value` that hold a file."""
    values: dict[str, str | None] = {}
    for folder in reversed(url.split("/")[:-1]):
        key, equals, value = folder.partition("=")
        if not equals:
            break
        values[unquote(key)] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return values


def placed(url: str, blocks: Iterable[Mapping[str, pa.Array]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Each block under `schema`, with where its rows came from, and nulls for the columns that it lacks."""
    constants, done = {fold(key): value for key, value in partition_values(url).items()} | {FILE: quote(url)}, 0
    for block in blocks:
        size = len(next(iter(block.values()), ()))
        columns = {LINE: pa.array(done + np.arange(size))} | {fold(name): cells for name, cells in block.items()}
        done += size
        arrays = [
            columns[name].cast(field.type, safe=False)
            if (name := fold(field.name)) in columns
            else pa.repeat(pa.scalar(constants.get(name), field.type), size)
            for field in schema
        ]
        yield pa.RecordBatch.from_arrays(arrays, schema=schema)


def _check_width(url: str, names: int) -> None:
    require(names <= MAX_COLUMNS, f"cannot read {url}: it names more than {MAX_FIELDS:,} features, the limit.")


def csv_kinds(url: str, style: Style) -> dict[str, int]:
    found: dict[str, int] = {}
    for block in cells.blocks(url, style):
        _check_width(url, len(block))
        for name, column in block.items():
            if not found.setdefault(name, 0) & cells.Cell.TEXT:
                found[name] |= int(cells.kinds(column))
    return found


def csv_blocks(url: str, style: Style, readings: Mapping[str, str]) -> Iterator[dict[str, pa.Array]]:
    for block in cells.blocks(url, style):
        yield {name: cells.typed(column, readings[fold(name)]) for name, column in block.items()}


def json_blocks(url: str, style: Style, dsjson: bool) -> Iterator[dict[str, pa.Array]]:
    objects = json_objects(url, style)
    objects = _decisions(url, objects) if dsjson else objects
    for turn in count():
        numbers, lines, size = [], [], 0
        for number, line in objects:
            numbers.append(number)
            lines.append(line)
            if (size := size + len(line)) > _BLOCK:
                break
        if not lines:
            return
        if not turn:  # Spark would take hours to infer a schema with a field for each row.
            _check_width(url, len(set(re.findall(r'"([^"\\]{1,200})": ?', "".join(lines)))))
        yield {LINE: pa.array(numbers), "__json": pa.array(lines, pa.string())}


def parquet_blocks(url: str) -> Iterator[dict[str, pa.Array]]:
    with reading(url), locate(url).open("rb") as file:
        parquet = pq.ParquetFile(file, buffer_size=_BLOCK, coerce_int96_timestamp_unit="us")
        for batch in parquet.iter_batches(rows_at_once(parquet.metadata)):
            yield dict(zip(batch.schema.names, batch.columns, strict=True))


def rows_at_once(footer: pq.FileMetaData) -> int:
    """How many rows of a file make a batch of modest size."""
    if not footer.num_rows:
        return 4096
    group = max(map(footer.row_group, range(footer.num_row_groups)), key=lambda group: group.num_rows)
    size = max(group.total_byte_size, 8 * sum(group.column(i).num_values for i in range(group.num_columns)))
    return int(min(4096, 1 + 4 * _BLOCK * group.num_rows // max(1, size)))


def _decisions(url: str, objects: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Vowpal Wabbit's DSJSON events, as the rows of a parametric bandit."""
    with reading(url):
        for number, line in objects:
            event: dict[str, Any] = parse_object(line, number)
            context = event.get("c")
            if "_outcomes" in event or "_slots" in (context or ()):
                raise ValueError(f"line {number:,} is multi-slot DSJSON (CCB or slates), which is not supported.")
            if event.get("_skipLearn") or (context is None and "RewardValue" in event):
                continue  # A decision that was never shown, or an outcome that found no decision.
            if not isinstance(context, dict) or "_multi" not in context:
                raise ValueError(f"line {number:,} is not a DSJSON decision among actions: it has no c._multi.")
            cost = event.get("_label_cost")
            yield (
                number,
                json.dumps(
                    {
                        "event_id": event.get("EventId"),
                        "timestamp": event.get("Timestamp"),
                        **from_dsjson(context),
                        "action": event.get("_labelIndex", event.get("_label_Action", 0) - 1),
                        "reward": None if cost is None else 0.0 - cost,
                        "propensity": event.get("_label_probability"),
                        "pdrop": float(event.get("pdrop", 0)),
                    }
                ),
            )
