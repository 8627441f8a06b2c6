"""Logs to the manifest of a dataset whose parts are stored, and whose features are not yet fitted."""

from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import SparkSession

from pipeline.config import Config
from pipeline.config.logs import Logs
from pipeline.data.actions import declared_bounds
from pipeline.data.decisions import completed, read_decisions
from pipeline.data.files import log_files, no_logs
from pipeline.data.index import Note
from pipeline.data.items import Items, read_items
from pipeline.data.merging import merged_layout
from pipeline.data.nights import Night, build_night
from pipeline.data.outcomes import OUTCOMES
from pipeline.data.parts import REJECTED
from pipeline.data.sources import filtered
from pipeline.data.tally import Tally
from pipeline.data.writer import Segment, Target, write
from pipeline.errors import InputError, require
from pipeline.schema import Layout, Manifest
from pipeline.storage import Location, atomically, remove


def build(spark: SparkSession, config: Config, folder: Location, note: Note) -> Manifest:
    items, nightly = read_items(spark, config), bool(config.logs.time)
    night = build_night(spark, config, items, note) if nightly else _build_whole(spark, config, items, folder)
    segments = list(night.segments.values())
    tally = Tally.total(segment.tally for segment in segments)
    _set_aside(night.segments, tally, config.logs.max_rejected, config.output / "rejected" / folder.name)
    counts = tally["counts"]
    require(counts["transitions"] > 0, "the logs hold no transition: every episode has one row, and none is terminal.")
    counts |= {
        "filtered_rows": night.read_rows - counts["rows"] - counts["duplicate_rows"] - counts["rejected_rows"],
        "pending_rows": night.pending_rows,
        "longest_episode": int(tally.ranges["ordinal"][1]) + 1,
    }
    parts = [
        replace(part, name=f"../{place.name}/{part.name}") if nightly else part
        for place, segment in night.segments.items()
        for part in segment.parts
    ]
    layout = merged_layout(segments, tally, config, items) if nightly else segments[0].layout
    timed = any(segment.timed for segment in segments)
    return Manifest(
        layout=_with_bounds(layout, config.logs, tally),
        parts=tuple(sorted(parts, key=lambda part: part.first_draw)),
        holdout=config.holdout,
        timed=timed,
        end_time=tally.ranges["order"][1] / (1e6 if timed else 1),
        counts=counts,
        rejections=dict(sorted(tally["rejections"].items(), key=lambda item: (-item[1], item[0]))),
        days=dict(sorted(tally["days"].items())),
        continued=counts["continued_episodes"] > 0,
        segments=tuple(place.name for place in night.segments if nightly),
        indexes=tuple(place.name for place in night.indexes),
        actions_taken=dict(sorted(tally["actions"].items())),
        propensity_range=tally.ranges.get("propensity"),
        reward_sum=float(f"{tally.reward:.12g}"),  # Its last digits depend on the order of adding.
    )


def _build_whole(spark: SparkSession, config: Config, items: Items | None, folder: Location) -> Night:
    logs = config.logs
    everything = read_decisions(spark, logs, log_files(logs))
    frame, read = filtered(everything, logs), everything.count()
    if not read:
        raise no_logs(
            config, f"the logs are empty: there are no rows in {logs.table or ', '.join(logs.path) or 'logs.query'}"
        )
    if not (kept := frame.count() if logs.where else read):
        raise no_logs(config, f"logs.where leaves none of the {read:,} rows.")
    frame = completed(frame, logs, log_files(logs.outcomes, OUTCOMES) if logs.outcomes else [])
    (segment,) = write(frame, config, items, [Target(folder, kept)])
    return Night({folder: segment}, [], read)


def _set_aside(segments: Mapping[Location, Segment], tally: Tally, tolerance: float, folder: Location) -> None:
    """Gather the refused episodes where the user can read them, and stop if there are too many."""
    remove(folder)
    if not (refused := tally["counts"].get("rejected_episodes")):
        return
    with atomically(folder) as draft:
        draft.mkdir()
        with (draft / "rows.json").open("wb") as rows:
            for place in (place for place, segment in segments.items() if segment.tally["rejections"]):
                rows.writelines(
                    (place / REJECTED / name).read_bytes()
                    for name in sorted(f.name for f in (place / REJECTED).iterdir())
                )
    total = refused + tally["counts"]["episodes"]
    if refused > tolerance * total or refused == total:
        found = sorted(tally["rejections"].items(), key=lambda item: (-item[1], item[0]))[:5]
        listed = "".join(f"\n  {count:,}: {why}, as in {tally.examples[why]:.200}" for why, count in found)
        raise InputError(
            f"{refused:,} of {total:,} episodes cannot be used, and logs.max_rejected "
            f"allows {100 * tolerance:g}%. Their rows are in {folder}.{listed}"
        )


def _with_bounds(layout: Layout, logs: Logs, tally: Tally) -> Layout:
    """Those that are not declared are the range of the training split, if it has any action."""
    if layout.kind != "continuous":
        return layout
    bounds = []
    for index, (field, given) in enumerate(
        zip(layout.action_fields, declared_bounds(logs, layout.action_fields), strict=True)
    ):
        low, high = given or tally.ranges.get(f"train action {index}") or tally.ranges[f"heldout action {index}"]
        require(low < high, f"the action {field.name!r} is always {low:g}: give logs.action_bounds.")
        bounds.append((low, high))
    lows, highs = zip(*bounds, strict=True)
    return replace(layout, low=lows, high=highs)
