"""Logs that have a time, as one segment for each day. A night builds only the segments that have changed.

An episode belongs to the day of its first row in the window. A segment's key is a digest of its episodes'
entries in the index, and of the outcome files that can reach them, so a late row renews just its own segment.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime
from functools import partial
from typing import NamedTuple

from pydantic import TypeAdapter
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from pipeline.config import Config
from pipeline.config.section import seconds
from pipeline.data.decisions import completed, read_decisions
from pipeline.data.files import no_logs, versions
from pipeline.data.frames import small_table
from pipeline.data.index import DAY, Index, Note
from pipeline.data.items import Items
from pipeline.data.merging import agree
from pipeline.data.outcomes import OUTCOMES, read_outcomes, wait_of
from pipeline.data.reader import MANIFEST, is_intact
from pipeline.data.sources import filtered
from pipeline.data.values import CONTINUED, CUT, TARGET, TIME, Table
from pipeline.data.writer import Segment, Target, episode_hash, write
from pipeline.errors import Damaged, InputError, require
from pipeline.storage import Location, key_of, read_json, write_json

_EVER = 1 << 62
_UNDATED, _OUTSIDE = -(10**9), -(10**9) - 1  # In place of a day.
_MOST_SEGMENTS = 128  # Over more days than this, a segment holds several.


class _Plan(NamedTuple):
    day: int
    folder: Location
    rows: int
    files: list[str]  # Their marks.
    outcomes: list[str]


@dataclass
class Night:
    segments: dict[Location, Segment]
    indexes: Sequence[Location]
    read_rows: int
    pending_rows: int = 0


def build_night(spark: SparkSession, config: Config, items: Items | None, note: Note) -> Night:
    return _Builder(spark, config, items, note).build()


class _Builder:
    def __init__(self, spark: SparkSession, config: Config, items: Items | None, note: Note) -> None:
        self.spark, self.config, self.logs, self.items = spark, config, config.logs, items
        self.identity, self.note = self.logs.episode or self.logs.id, note
        self.index = Index(spark, config, "logs", partial(read_decisions, spark, self.logs), note, self.identity)
        self.outcomes, self.wait = None, wait_of(self.logs)
        if self.logs.outcomes and self.wait is not None:
            self.outcomes = Index(spark, config, OUTCOMES, partial(read_outcomes, spark, self.logs.outcomes), note)
        self.start, self.end = self._window()
        self.until = min(self.end, self._settled())  # Later decisions are left out.
        spans = [self.index.spans[mark] for mark in self.index.overlapping(self.start, self.end)]
        days = (
            min(self.end, max((s.last or 0 for s in spans), default=0))
            - max(self.start, min((s.first or 0 for s in spans), default=0))
        ) // DAY
        self.days_each = 1 << (max(0, days) // _MOST_SEGMENTS).bit_length()

    def _window(self) -> tuple[int, int]:
        spans, logs = self.index.spans.values(), self.logs
        if not any(span.rows for span in spans):
            raise no_logs(self.config, f"the logs are empty: there are no rows in {', '.join(logs.path)}")
        if not any(span.last is not None or span.undated for span in spans):
            raise no_logs(self.config, f"logs.where leaves none of the {sum(s.rows for s in spans):,} rows.")
        times = [span.last for span in spans if span.last is not None]
        require(bool(times), f"logs.time: no value of {logs.time!r} is a time such as 2025-01-31T12:00:00Z.")
        self.newest, length = max(times), round(seconds(logs.window) * 1e6) if logs.window else None
        if self.config.date:
            end = ((self.config.date - date(1970, 1, 1)).days + 1) * DAY
        else:  # A window of whole days is the same as with the newest row's date.
            end = self.newest + 1 if length and length % DAY else (self.newest // DAY + 1) * DAY
        return end - length if length else -_EVER, end

    def _settled(self) -> int:
        """The time before which decisions have had their whole wait, by the newest outcome."""
        if self.outcomes is None or self.wait is None:
            return _EVER
        spans = self.outcomes.spans.values()
        undated = sum(span.undated for span in spans)
        require(not undated, f"{OUTCOMES}.time is missing, or is not a time, in {undated:,} rows.")
        times = [span.last for span in spans if span.last is not None]
        if not times:
            raise no_logs(self.config, f"{OUTCOMES} has no rows, so no decision's wait has passed.")
        return max(times) - self.wait + 1

    def build(self) -> Night:
        placed = self._placed()
        plans = [] if placed is None else self._plans(placed)
        if placed is None or not any(plan.day != _UNDATED for plan in plans):
            raise no_logs(self.config, self._why_empty())
        segments = {plan.folder: segment for plan in plans if (segment := _stored(plan.folder))}
        self.note(plan.folder for plan in plans)
        stale = [plan for plan in plans if plan.folder not in segments]
        try:
            segments |= self._write(placed, stale) if stale else {}
            # What a column holds is judged from the days that are built together.
            whole = len(stale) == len(plans) or agree(list(segments.values()), self.config, self.items)
        except InputError:  # Alone, the new days may only lack a column, or be too small to judge.
            if len(stale) == len(plans):
                raise
            whole = False
        if not whole:
            segments = self._write(placed, plans)
        indexes = [folder for index in filter(None, (self.index, self.outcomes)) for folder in index.batches]
        read = sum(span.rows for span in self.index.spans.values())
        return Night({plan.folder: segments[plan.folder] for plan in plans}, indexes, read, self._pending())

    def _why_empty(self) -> str:
        if self.until < self.end and self.index.overlapping(max(self.start, self.until), self.end):
            newest = _shown(self.until + (self.wait or 0))
            return f"every decision is still within {OUTCOMES}.wait: the newest outcome is from {newest}."
        since = f"from {_shown(self.start)} " if self.start > -_EVER else ""
        return f"the logs have no rows {since}up to {_shown(self.end)}. The newest is from {_shown(self.newest)}."

    def _day(self, time: Column) -> Column:
        return F.floor(time / (DAY * self.days_each)) * self.days_each

    def _placed(self) -> DataFrame | None:
        """The entries that are not outside the window, each with its episode's `home` day."""
        spans, episodic = self.index.spans, bool(self.logs.episode)
        marks = self.index.overlapping(self.start, self.until)
        if not marks:
            return None
        marks = [*spans] if episodic else [*marks, *(mark for mark, span in spans.items() if span.undated)]
        first, last, keyed = F.col("first"), F.col("last"), F.col("key").isNotNull()
        inside = (last >= self.start) & (first < self.until)
        entries = self.index.entries(marks).withColumn(
            "day", F.when(inside, self._day(F.greatest(first, F.lit(self.start))))
        )
        episode = Window.partitionBy(F.coalesce("key", F.xxhash64("file", "first")))
        undated = F.when(F.max(first).over(episode).isNull(), _UNDATED).otherwise(_OUTSIDE)
        # An unflagged last row is not terminal if rows are known to follow it.
        cut = keyed & F.lit(episodic and self.logs.last_row == "terminal") & (F.max(last).over(episode) >= self.until)
        found = {
            "home": F.coalesce(F.min("day").over(episode), undated),
            CONTINUED: F.coalesce(keyed & F.lit(episodic) & (F.min(first).over(episode) < self.start), F.lit(False)),
            CUT: F.coalesce(cut, F.lit(False)),
        }
        return entries.withColumns(found).where(inside | first.isNull()).persist()

    def _plans(self, placed: DataFrame) -> list[_Plan]:
        config, by_day = self.config, dict[int, list[tuple[str, int, int, int | None, int | None]]]()
        digest = F.bit_xor(F.xxhash64("key", "rows", "first", "last", CONTINUED, CUT))
        found = placed.where(F.col("home") != _OUTSIDE).groupBy("home", "file")
        for day, *entry in found.agg(digest, F.sum("rows"), F.min("first"), F.max("last")).collect():
            by_day.setdefault(day, []).append(tuple(entry))
        settings = [
            self.logs.model_dump(exclude={"path": True, "window": True, "max_rejected": True, "outcomes": {"path"}}),
            *(config.features.types, config.evaluate.segment, config.holdout, config.policy_columns),
        ]
        every_outcome = versions(config, OUTCOMES) if self.logs.outcomes and not self.outcomes else []
        plans = []
        for day, entries in sorted(by_day.items()):
            files, _, rows, *limits = zip(*sorted(entries), strict=True)
            times = [time for limit in limits for time in limit if time is not None]
            first, last = max(self.start, min(times, default=0)), min(self.until, max(times, default=0) + 1)
            reach = (
                self.outcomes.overlapping(first - self.wait, last + self.wait) if self.outcomes and self.wait else []
            )
            key = key_of(
                settings,
                day,
                sorted(entries),
                first if times else 0,
                last if times else 0,
                sorted(reach),
                every_outcome,
            )
            name = "undated" if day == _UNDATED else _shown(day * DAY)[:10]
            plans.append(_Plan(day, config.output / "datasets" / f"{name}-{key}", sum(rows), list(files), reach))
        return plans

    def _write(self, placed: DataFrame, plans: list[_Plan]) -> dict[Location, Segment]:
        logs, time = self.logs, F.col(TIME)
        frame = filtered(read_decisions(self.spark, logs, self.index.files_of(m for p in plans for m in p.files)), logs)
        frame = frame.where(time.isNull() | ((time >= self.start) & (time < self.until)))
        day = F.coalesce(self._day(time), F.lit(_UNDATED))
        if self.identity:  # Most episodes are on their own day, so only the others need a join.
            is_usual = F.coalesce(F.col("home") == F.col("day"), F.lit(False)) & ~F.col(CONTINUED) & ~F.col(CUT)
            others = placed.where(F.col("key").isNotNull() & ~is_usual)
            others = (
                others.select(F.col("key").alias("__key"), F.col("home").alias("__home"), CONTINUED, CUT)
                .distinct()
                .persist()
            )
            others.count()  # Knowing that they are few, Spark sends them to the rows instead of shuffling both.
            name = Table(frame).scalar(self.identity, "logs.episode").text()
            frame, day = frame.join(others, episode_hash(name) == F.col("__key"), "left"), F.coalesce("__home", day)
        flags = {flag: F.coalesce(flag, F.lit(False)) if self.identity else F.lit(False) for flag in (CONTINUED, CUT)}
        targets = small_table(
            self.spark, [{"__day": p.day, TARGET: i} for i, p in enumerate(plans)], f"__day long, {TARGET} int"
        )
        frame = (
            frame.withColumns(flags).join(F.broadcast(targets), day == F.col("__day")).drop("__key", "__home", "__day")
        )

        outcome_files = versions(self.config, OUTCOMES) if logs.outcomes else []
        if self.outcomes:
            outcome_files = self.outcomes.files_of(mark for plan in plans for mark in plan.outcomes) or outcome_files
        frame = completed(frame, logs, outcome_files)
        segments = write(frame, self.config, self.items, [Target(plan.folder, plan.rows) for plan in plans])
        for plan, segment in zip(plans, segments, strict=True):
            write_json(plan.folder / MANIFEST, asdict(segment))
        return {plan.folder: segment for plan, segment in zip(plans, segments, strict=True)}

    def _pending(self) -> int:
        start = max(self.start, self.until)
        files = self.index.files_of(self.index.overlapping(start, self.end)) if start < self.end else []
        if not files:
            return 0
        try:
            frame = filtered(read_decisions(self.spark, self.logs, files), self.logs)
        except InputError:
            frame = filtered(read_decisions(self.spark, self.logs, self.index.files), self.logs)
        return frame.where((F.col(TIME) >= start) & (F.col(TIME) < self.end)).count()


def _stored(folder: Location) -> Segment | None:
    try:
        record = read_json(folder / MANIFEST)
    except (FileNotFoundError, Damaged):
        return None
    segment = TypeAdapter(Segment).validate_python(record)
    return segment if is_intact(folder, segment.parts) else None


def _shown(time: int) -> str:
    return datetime.fromtimestamp(min(max(time / 1e6, -6e10), 2.5e11), UTC).strftime("%Y-%m-%d %H:%M UTC")
