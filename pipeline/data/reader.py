"""A stored dataset, read part by part through Petastorm."""

import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from pipeline.errors import Damaged
from pipeline.export.translation import translate_columns
from pipeline.schema import Array, Ending, Layout, Manifest, Part, Rows, metric_column
from pipeline.storage import Location, local_copy, read_json

MANIFEST = "_manifest.json"  # It is written last, so a folder without one is not whole.


def file_of(folder: Location, part: Part) -> Location:
    name = part.name
    while name.startswith("../"):  # An object store knows no parent folders.
        folder, name = folder.parent, name[3:]
    return folder / name


def is_intact(folder: Location, parts: Sequence[Part]) -> bool:
    """By their sizes, and by their checksums if they have been touched since the manifest was written."""
    try:
        sealed = (folder / MANIFEST).stat().st_mtime
        for part in parts:
            stat = (file := file_of(folder, part)).stat()
            if stat.st_size != part.bytes or (stat.st_mtime > sealed and not _is_whole(file.read_bytes(), part)):
                return False
    except FileNotFoundError:
        return False
    return True


def _is_whole(content: bytes | pa.Buffer, part: Part) -> bool:
    return len(content) == part.bytes and part.checksum in (None, zlib.crc32(content))


@dataclass(frozen=True)
class Dataset:
    folder: Location
    manifest: Manifest
    _layouts: dict[str, Layout] = field(default_factory=dict, init=False, repr=False, compare=False)  # By segment.

    @classmethod
    def open(cls, folder: Location) -> "Dataset":
        return cls(folder, TypeAdapter(Manifest).validate_python(read_json(folder / MANIFEST)))

    @staticmethod
    def joined(datasets: Sequence["Dataset"], like: "Dataset") -> "Dataset":
        """Their training parts, read under the layout of `like`, whose held-out parts it has too."""
        parts = [
            replace(part, name=os.path.relpath(str(file_of(dataset.folder, part)), str(like.folder)))
            for dataset in datasets
            for part in dataset.manifest.split(heldout=False)
        ]
        return Dataset(like.folder, replace(like.manifest, parts=(*like.manifest.split(heldout=True), *parts)))

    @property
    def url(self) -> str:
        return _url(self.folder)

    @property
    def urls(self) -> list[str]:
        """The Petastorm datasets that together hold the rows."""
        return sorted({_url(file_of(self.folder, part).parent) for part in self.manifest.parts})

    @property
    def rejected(self) -> Location:
        return self.folder.parent.parent / "rejected" / self.folder.name

    @property
    def folders(self) -> list[Location]:
        """Every stored folder that it needs, or that spares the next night work. Other datasets may share them."""
        beside = (self.folder.parent / name for name in (*self.manifest.segments, *self.manifest.indexes))
        return [self.folder, self.rejected, *beside]

    def intact(self, part: Part) -> bool:
        return is_intact(self.folder, [part])

    @contextmanager
    def _verified(self, part: Part) -> Iterator[Path]:
        file = file_of(self.folder, part)
        with ExitStack() as stack:
            local = None
            with suppress(FileNotFoundError):
                copy = stack.enter_context(local_copy(file))
                with pa.memory_map(str(copy)) as content:
                    local = copy if _is_whole(content.read_buffer(), part) else None
            if local is None:
                file.unlink(missing_ok=True)  # So that the next run sees what it must rebuild.
                raise Damaged(f"{file} is missing or damaged. Run again to rebuild it.")
            yield local

    def _stored_layout(self, part: Part) -> Layout:
        folder = file_of(self.folder, part).parent
        if folder.name not in self.manifest.segments:
            return self.manifest.layout
        if folder.name not in self._layouts:
            try:
                self._layouts[folder.name] = TypeAdapter(Layout).validate_python(read_json(folder / MANIFEST)["layout"])
            except FileNotFoundError:
                raise Damaged(f"{folder} is missing or damaged. Run again to rebuild it.") from None
        return self._layouts[folder.name]

    def columns(self, part: Part, names: Sequence[str]) -> dict[str, Array]:
        """In the terms of the manifest's layout. A column that the part lacks is left out."""
        with self._verified(part) as file:
            found = _as_arrays(_through_petastorm(file, [*names, "allows_all"]))
        return translate_columns(found, self._stored_layout(part), self.manifest.layout)

    def first_rows(self, part: Part, names: Sequence[str], at_once: int) -> Iterator[dict[str, Array]]:
        """Columns of lists, a few rows at a time. Petastorm would decode the whole part."""
        with self._verified(part) as file, pq.ParquetFile(file, buffer_size=1 << 20) as parquet:
            for batch in parquet.iter_batches(at_once, columns=names):
                found = _as_arrays(pa.Table.from_batches([batch]))
                yield translate_columns(found, self._stored_layout(part), self.manifest.layout)

    def read(self, part: Part, extra: Sequence[str] = ()) -> Rows:
        layout = self.manifest.layout
        outcomes = ["reward", *map(metric_column, range(len(layout.metrics)))]
        names = ["state", "action", "acted", "propensity", "time_since_first", "ending", *outcomes, *extra]
        found = self.columns(part, [*names, "allowed", "candidates", "picture"])
        found |= {
            name: np.full(part.rows, blank) for name, blank in _BLANK.items() if name in extra and name not in found
        }
        shape = (part.rows, layout.choices)
        described = len(layout.action_fields) if layout.kind == "parametric" else 0
        return Rows(
            state=found["state"],
            action=found["action"],
            acted=found["acted"],
            allowed=found.get("allowed", np.broadcast_to(True, shape)),
            candidates=found.get("candidates", np.empty(0, np.float32)).reshape(*shape, described),
            propensity=found["propensity"],
            outcome=np.stack([found[name] for name in outcomes], 1),
            time=found["time_since_first"],
            ending=found["ending"],
            picture=np.frombuffer(b"".join(found.get("picture", ())), np.uint8).reshape(part.rows, *layout.picture),
            extra={name: found[name] for name in extra},
        )

    def sample(self, *, heldout: bool, max_rows: int, extra: Sequence[str] = ()) -> Rows | None:
        """A random sample of whole episodes: a split's first by draw. It has at least one, unless it is None."""
        if not (parts := self.manifest.split(heldout=heldout)):
            return None
        low, high = min(part.first_draw for part in parts), self.manifest.holdout if heldout else 1.0
        share = 1.1 * (max_rows + 1) / sum(part.rows for part in parts)
        while True:
            limit = low + (high - low) * share if share < 1 else np.inf
            pieces = (self.read(part, [*extra, "draw"]) for part in parts if part.first_draw <= limit)
            rows = Rows.join([piece[np.flatnonzero(piece.extra["draw"] <= limit)] for piece in pieces])
            if len(rows) >= max_rows or share >= 1:
                break
            share *= 2
        order = np.argsort(rows.extra["draw"], kind="stable")
        ends = np.flatnonzero(rows.ending[order] != Ending.NONE) + 1
        rows = rows[order[: ends[ends <= max_rows].max(initial=ends[0])]]
        return replace(rows, extra={name: rows.extra[name] for name in extra})

    def newest(self, max_rows: int, extra: Sequence[str] = ()) -> Rows | None:
        """Some rows of the last day, from either split. They are not whole episodes. None without `logs.time`."""
        day, taken = max(self.manifest.days, default=None), []
        for part in self.manifest.parts:
            if part.last_day == day and max_rows > 0:
                rows = self.read(part, [*extra, "day"])
                taken.append(rows[np.flatnonzero(rows.extra["day"] == day)[:max_rows]])
                max_rows -= len(taken[-1])
        return Rows.join(taken) if taken else None


_BLANK = {"day": "", "made_by": "", "continued": False}  # Columns that only some settings fill.


def _url(folder: Location) -> str:
    return f"file://{folder}" if isinstance(folder, Path) else str(folder)


def _through_petastorm(file: Path, names: Sequence[str]) -> pa.Table:
    """Those of the columns that the file has."""
    with warnings.catch_warnings(action="ignore"):  # Petastorm uses an API that pyarrow has deprecated.
        from petastorm.arrow_reader_worker import ArrowReaderWorker
        from petastorm.fs_utils import get_filesystem_and_path_or_paths
        from petastorm.reader import Reader
        from petastorm.workers_pool.thread_pool import ThreadPool

        class Tables(ArrowReaderWorker):
            """Leaves a row group in Arrow. `make_batch_reader` makes an array of each row, and then stacks them."""

            @staticmethod
            def new_results_queue_reader() -> object:
                return SimpleNamespace(batched_output=True, read_next=lambda pool, *_: pool.get_results())

        system, paths = get_filesystem_and_path_or_paths([f"file://{file}"])
        options = {"reader_pool": ThreadPool(1), "worker_class": Tables, "is_batched_reader": True}
        with Reader(system, paths, [f"^{name}$" for name in names], shuffle_row_groups=False, **options) as reader:
            return next(reader)


def _as_arrays(table: pa.Table) -> dict[str, Array]:
    found = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if pa.types.is_list(column.type):
            flat = _writable(column.flatten())
            found[name] = flat.reshape(len(column), len(flat) // len(column))
        else:
            values = _writable(column)
            found[name] = values.astype(str) if pa.types.is_string(column.type) else values
    return found


def _writable(values: pa.Array) -> Array:
    """Torch wants memory that it may write to. Arrow's is ours alone, so floats need no copy."""
    if values.type == pa.float32() and len(values):
        return np.frombuffer(values.buffers()[1], np.float32, len(values), 4 * values.offset)
    return np.asarray(values.to_numpy(zero_copy_only=False, writable=True))
