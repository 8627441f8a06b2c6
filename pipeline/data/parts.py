"""Steps, grouped by part, to Parquet files of one row group each. This runs on Spark's executors."""

import json
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.data.arrays import lengths, merged, unbundled
from pipeline.data.episodes import Episodes, to_episodes
from pipeline.data.limits import MAX_EPISODE_BYTES, MAX_EPISODE_ROWS
from pipeline.data.rows import Columns, Raw, Recipe, to_columns
from pipeline.data.tally import Tally, tally_part
from pipeline.errors import require
from pipeline.locations import locate
from pipeline.schema import Array, Part

REJECTED = "_rejected"  # Petastorm passes over what starts with an underscore.
_WORKING = ("terminal", "truncated", "logged_reward", "time", "cut")


class Slot(NamedTuple):
    """Where a part goes."""

    folder: str
    name: str
    heldout: bool


class Written(NamedTuple):
    slot: int
    part: Part | None  # None if no row was accepted.
    tally: Tally


def write_parts(batches: Iterable[pa.RecordBatch], recipe: Recipe, slots: Sequence[Slot]) -> Iterator[Written | None]:
    """None if a list is longer than the recipe presumes."""
    for index, pieces in groupby(_pieces(batches), lambda piece: piece["slot"][0].as_py()):
        slot = slots[index]
        raw = merged(_held(pieces, recipe))
        state = unbundled(raw["state"], recipe.state)
        if any(lengths(state[path]).max() > length for path, length in recipe.presumed.items()):
            yield None
            return
        order = _in_order(raw)
        columns, checks = ({name: each[order] for name, each in found.items()} for found in to_columns(raw, recipe))
        found = to_episodes(columns, checks, recipe)
        accepted = _accepted(found)
        tally, part = tally_part(found, accepted, recipe.layout, slot.heldout), None
        if counts := tally["counts"] if len(accepted["acted"]) else None:
            size, checksum = write_table(
                pa.table({k: _arrow(v) for k, v in accepted.items()}), slot.folder, f"{slot.name}.parquet"
            )
            part = Part(
                f"{slot.name}.parquet",
                slot.heldout,
                counts["rows"],
                counts["episodes"],
                counts["transitions"],
                size,
                checksum,
                first_draw=float(accepted["draw"][0]),
                last_day=max(tally["days"], default=""),
            )
        if tally["rejections"]:
            tally.examples = _set_aside(found, slot)
        yield Written(index, part, tally)


def _pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cut where the part changes."""
    for batch in batches:
        edges = [0, *np.flatnonzero(np.diff(batch["slot"].to_numpy())) + 1, len(batch)]
        yield from (batch.slice(start, end - start) for start, end in pairwise(edges))


def _held(pieces: Iterable[pa.RecordBatch], recipe: Recipe) -> list[pa.RecordBatch]:
    """An episode that is too long is refused before much more of it is in memory."""
    limit = min(MAX_EPISODE_ROWS, MAX_EPISODE_BYTES // recipe.row_bytes)
    held, checked, rows = [], 0, 0
    for piece in pieces:
        held.append(piece)
        if (rows := rows + len(piece)) > max(limit, 1.25 * checked):
            _refuse_longer(held, limit)
            checked = rows
    if rows > limit:
        _refuse_longer(held, limit)
    return held


def _refuse_longer(pieces: Sequence[pa.RecordBatch], limit: int) -> None:
    episodes, rows = pa.chunked_array([piece["episode"] for piece in pieces]).value_counts().flatten()
    require(
        pc.max(rows).as_py() <= limit,
        f"the episode {episodes[rows.to_numpy().argmax()].as_py()!r} has over {limit:,} rows, the limit for rows of "
        "this size. Cut long histories into episodes with logs.derive, such as one for each week.",
    )


def _in_order(raw: Raw) -> Array:
    keys = pa.table({name: raw[name] for name in ("draw", "episode", "sequence_number", "time") if name in raw})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names], null_placement="at_start")
    return np.asarray(order)


def _accepted(found: Episodes) -> Columns:
    rows = found.rejected < 0 if found.rejected.max() >= 0 else slice(None)
    columns = {name: column[rows] for name, column in found.columns.items() if name not in _WORKING}
    columns.setdefault("continued", np.zeros(len(columns["acted"]), bool))
    if "time" in found.columns:
        days, index = np.unique(found.columns["time"][rows].astype("M8[us]").astype("M8[D]"), return_inverse=True)
        columns["day"] = days.astype(str).astype(object)[index]
    return columns


def _arrow(column: Array) -> pa.Array:
    """Petastorm cannot read ragged or null lists, so each row of a matrix is a full one."""
    if column.ndim == 1:
        return pa.array(column)
    offsets = np.arange(len(column) + 1, dtype=np.int32) * column.shape[1]
    element = pa.field("element", pa.from_numpy_dtype(column.dtype), nullable=False)  # Quicker to decode.
    return pa.ListArray.from_arrays(offsets, column.ravel(), type=pa.list_(element))


def write_table(table: pa.Table, folder: str, name: str) -> tuple[int, int]:
    """Returns the file's size and checksum."""
    sink = pa.BufferOutputStream()
    coded = [field.name for field in table.schema if pa.types.is_string(field.type) and field.name != "episode"]
    pq.write_table(table, sink, row_group_size=max(1, len(table)), use_dictionary=coded, write_statistics=False)
    content = sink.getvalue().to_pybytes()
    _put(folder, name, content)
    return len(content), zlib.crc32(content)


def _put(folder: str, name: str, content: bytes) -> None:
    place = locate(folder)
    if not place.protocol:
        place.mkdir(parents=True, exist_ok=True)
    (place / name).write_bytes(content)


def _set_aside(found: Episodes, slot: Slot) -> dict[str, str]:
    """Write the refused episodes where the user can read them. Returns an example of each reason."""
    import pandas as pd

    rows, columns = found.rejected >= 0, found.columns
    shown = pd.DataFrame(
        {
            "reason": np.array(found.reasons, object)[found.rejected[rows]],
            "at_fault": found.fault[rows] >= 0,
            "episode": columns["episode"][rows],
            "order": columns["sequence_number"][rows],
            "action_index": columns["action"][rows].tolist(),
            "reward": columns["logged_reward"][rows],
            "propensity": columns["propensity"][rows],
            "state": list(columns["state"][rows]),
        }
    )
    _put(f"{slot.folder}/{REJECTED}", f"{slot.name}.json", shown.to_json(orient="records", lines=True).encode())
    examples = (
        shown[shown.at_fault]
        .drop_duplicates("reason")
        .set_index("reason")[["episode", "order", "reward", "propensity"]]
    )
    return {
        str(reason): json.dumps(
            {name: value for name, value in row.items() if value == value and value not in (np.inf, -np.inf)},
            ensure_ascii=False,
            separators=(",", ":"),
        )
        for reason, row in examples.to_dict("index").items()
    }


def write_entries(batches: Iterable[pa.RecordBatch], folder: str) -> Iterator[tuple[Part, dict[str, Any]]]:
    """Some of an index (see `index.Index.entries`), with each file's rows, first and last times, and undated rows."""
    if not (held := list(batches)):
        return
    table, name = pa.Table.from_batches(held), f"{uuid.uuid4().hex}.parquet"
    kept = table.filter(table["kept"]).drop_columns("kept")
    spans = {file: (rows, None, None, 0) for file, rows in _by_file(table, ("rows", "sum"))}
    undated = dict(_by_file(kept.filter(kept["first"].is_null()), ("rows", "sum")))
    for file, first, last in _by_file(kept, ("first", "min"), ("last", "max")):
        spans[file] = (spans[file][0], first, last, undated.get(file, 0))
    yield Part(name, False, len(kept), 0, 0, *write_table(kept, folder, name)), spans


def _by_file(table: pa.Table, *totals: tuple[str, str]) -> Iterator[Any]:
    found = table.group_by("file").aggregate(list(totals)).to_pydict()
    return zip(found["file"], *(found["_".join(total)] for total in totals), strict=True)
