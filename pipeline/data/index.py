"""Which files hold which episodes on which days. A file is indexed once, so a night reads only new logs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

from pydantic import TypeAdapter
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from pipeline.config import Config
from pipeline.data.batches import FILE
from pipeline.data.files import File, versions
from pipeline.data.frames import gathered, small_table
from pipeline.data.parts import write_entries
from pipeline.data.reader import MANIFEST, is_intact
from pipeline.data.sources import file_url, filtered, read_parquet
from pipeline.data.values import TIME, Table, column
from pipeline.data.writer import episode_hash
from pipeline.errors import Damaged, InputError
from pipeline.schema import Part
from pipeline.storage import Location, key_of, read_json, remove, write_json

DAY = 86_400_000_000  # In microseconds.
Read = Callable[[Sequence[File]], DataFrame]
Note = Callable[[Iterable[Location]], None]  # Is told of folders before they are made.


class Span(NamedTuple):
    """Of a file. Its times are those of the rows that `where` keeps."""

    rows: int
    first: int | None
    last: int | None
    undated: int


@dataclass
class _Batch:
    spans: dict[str, Span]  # By mark.
    parts: list[Part]


class Index:
    """`key` is the setting that holds the source, and `identity` the column of its episodes, if they matter."""

    def __init__(
        self, spark: SparkSession, config: Config, key: str, read: Read, note: Note, identity: str | None = None
    ) -> None:
        self.spark, self.source, self.key, self.identity = spark, config.logs.sources[key], key, identity
        self.files = versions(config, key)
        sql = " ".join([*self.source.derive.values(), self.source.where or ""])
        # With a window function or a subquery, a row may depend on rows in any other file.
        self.apart = bool(self.source.path) and not re.search(r"(?i)\b(over|select)\b", sql)
        together = key_of(self.files)
        self.marks = {file: key_of(file) if self.apart else together for file in self.files}
        prefix = f"index-{key_of(self.source.model_dump(exclude={'path', 'window', 'items', 'outcomes'}), identity)}"
        root = config.output / "datasets"
        self.batches = {folder: batch for folder in sorted(root.glob(f"{prefix}-*")) if (batch := self._stored(folder))}
        if new := [file for file, mark in self.marks.items() if mark not in self.spans]:
            folder = root / f"{prefix}-{key_of(new)}"
            note([folder])
            try:
                self.batches[folder] = self._add(read(new), new, folder)
            except InputError:  # The new files may only lack a column, or not show how their dates are spelled.
                if len(new) == len(self.files):
                    raise
                self.batches[folder] = self._add(read(self.files), new, folder)

    @property
    def spans(self) -> dict[str, Span]:
        """By mark."""
        found = {mark: span for batch in self.batches.values() for mark, span in batch.spans.items()}
        return {mark: found[mark] for mark in self.marks.values() if mark in found}

    def files_of(self, marks: Iterable[str]) -> list[File]:
        wanted = set(marks)
        return [file for file, mark in self.marks.items() if mark in wanted]

    def overlapping(self, start: int, end: int) -> list[str]:
        """The marks of the files that may have rows in [start, end)."""
        dated = {
            mark: (s.first, s.last) for mark, s in self.spans.items() if s.first is not None and s.last is not None
        }
        return [mark for mark, (first, last) in dated.items() if first < end and last >= start]

    def entries(self, marks: Iterable[str]) -> DataFrame:
        """For each `file`, episode `key` and day: its `rows`, and their `first` and `last` times."""
        left, frames = set(marks), []
        for folder, batch in self.batches.items():
            if batch.parts and (ours := left & batch.spans.keys()):
                left -= ours
                urls = [str(folder / part.name) for part in batch.parts]
                frames.append((urls, sorted(ours)))
        frame = read_parquet(self.spark, [url for urls, _ in frames for url in urls])
        wanted = [{"batch": urls[0].split("/")[-2], "file": mark} for urls, ours in frames for mark in ours]
        return frame.join(F.broadcast(small_table(self.spark, wanted, "batch string, file string")), ["batch", "file"])

    def _stored(self, folder: Location) -> _Batch | None:
        try:
            batch = TypeAdapter(_Batch).validate_python(read_json(folder / MANIFEST))
        except (FileNotFoundError, Damaged):
            return None
        in_use = not batch.spans.keys().isdisjoint(self.marks.values())
        return batch if in_use and is_intact(folder, batch.parts) else None

    def _add(self, frame: DataFrame, files: Sequence[File], folder: Location) -> _Batch:
        filtered(frame, self.source, self.key)  # It names the setting if the SQL is wrong.
        kept = F.coalesce(F.expr(self.source.where or "true"), F.lit(False))
        setting = "logs.id" if self.identity == getattr(self.source, "id", None) else "logs.episode"
        name = Table(frame).scalar(self.identity, setting).text() if self.identity else F.lit(None)
        rows = frame.select(
            column(FILE), TIME, kept.alias("kept"), F.when(name.isNotNull(), episode_hash(name)).alias("key")
        )
        entries = rows.groupBy(
            FILE, "kept", F.when(F.col("kept"), F.col("key")).alias("key"), F.floor(F.col(TIME) / DAY)
        )
        found = entries.agg(F.count("*").alias("rows"), F.min(TIME).alias("first"), F.max(TIME).alias("last"))
        if self.apart:
            marks = [{"url": file.url, "file": self.marks[file]} for file in files]
            found = found.join(
                F.broadcast(small_table(self.spark, marks, "url string, file string")), file_url() == F.col("url")
            )
        else:
            found = found.withColumn("file", F.lit(self.marks[files[0]]))
        remove(folder)
        batch = _Batch({self.marks[file]: Span(0, None, None, 0) for file in files}, [])
        found = found.select(F.lit(folder.name).alias("batch"), "file", "kept", "key", "rows", "first", "last")
        for part, spans in gathered(found, partial(write_entries, folder=str(folder))):
            batch.parts.append(part)
            batch.spans |= {mark: _joined(batch.spans[mark], Span(*span)) for mark, span in spans.items()}
        write_json(folder / MANIFEST, asdict(batch))
        return batch


def _joined(a: Span, b: Span) -> Span:
    times = [time for time in (a.first, a.last, b.first, b.last) if time is not None]
    return Span(a.rows + b.rows, min(times, default=None), max(times, default=None), a.undated + b.undated)
