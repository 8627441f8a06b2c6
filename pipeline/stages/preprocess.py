"""Logs to a dataset."""

import math
from dataclasses import asdict, replace
from pathlib import Path

from pyspark.sql import DataFrame, Observation, Row, SparkSession
from pyspark.sql import functions as F

from pipeline.config import Config
from pipeline.data.episodes import Partitioning, to_episodes
from pipeline.data.logs import filtered, literal, log_files, read_logs
from pipeline.data.reader import MANIFEST, Dataset
from pipeline.data.spark import spark_session
from pipeline.data.statistics import with_features
from pipeline.data.steps import to_steps
from pipeline.data.writer import writing
from pipeline.errors import InputError, require
from pipeline.schema import Ending, Layout, Manifest, Part
from pipeline.storage import atomically, key_of, remove, write_json


def dataset_folder(config: Config) -> Path:
    sources = [config.logs, *filter(None, [config.logs.items])]
    found = [file for source in sources for file in log_files(config.logs.model_copy(update={"path": source.path}))]
    files = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in found]
    settings = config.model_dump(include={"logs": True, "features": True, "evaluate": {"segment"}})
    return config.output / "datasets" / key_of(files, settings, config.holdout, config.policy_columns)


def stored_dataset(folder: Path) -> Dataset | None:
    dataset = Dataset.open(folder) if (folder / MANIFEST).exists() else None
    return dataset if dataset and all(map(dataset.intact, dataset.manifest.parts)) else None


def preprocess(config: Config, folder: Path) -> Dataset:
    remove(folder)
    with atomically(folder) as draft:
        with spark_session(config.output / "diagnostics" / "spark.log") as spark:
            manifest = _write(spark, config, draft, config.output / "rejected" / folder.name)
        write_json(draft / MANIFEST, asdict(with_features(Dataset(draft, manifest), config.features)))
    return Dataset.open(folder)


def _write(spark: SparkSession, config: Config, folder: Path, set_aside: Path) -> Manifest:
    logs = config.logs
    everything = read_logs(spark, logs)
    frame = filtered(everything, logs)
    read = everything.count()
    kept = frame.count() if logs.where else read
    require(read > 0, f"the logs are empty: there are no rows in {', '.join(logs.path)}")
    require(kept > 0, f"logs.where leaves none of the {read:,} rows.")

    steps, counter = to_steps(frame, config), Observation()
    parts = Partitioning.plan(steps, kept, config.holdout)
    with writing(to_episodes(steps, logs, parts, counter), steps.layout, parts, folder):
        counts = {**counter.get, "filtered_rows": read - kept}
        rejections = {}
        if counts["rejected_rows"]:
            refused = to_episodes(steps, logs, parts, Observation()).where(F.col("rejected").isNotNull())
            rejections = _set_aside(refused, counts, logs.max_rejected, set_aside)
    everything.unpersist()

    summaries = _summarize(spark.read.parquet(*literal(sorted(folder.glob("*.parquet")))), steps.layout)
    for name in (
        "rows",
        "transitions",
        "terminal_episodes",
        "unfinished_episodes",
        "episodes_without_transition",
        "rows_without_propensity",
    ):
        counts[name] = sum(summary[name] for summary in summaries)
    counts["longest_episode"] = max(summary.longest for summary in summaries)
    require(counts["transitions"] > 0, "the logs hold no transition: every episode has one row, and none is terminal.")
    return Manifest(
        layout=_with_bounds(steps.layout, [s for s in summaries if s.name.startswith("train")] or summaries),
        parts=tuple(
            Part(
                s.name,
                s.name.startswith("heldout"),
                s.rows,
                s.episodes,
                s.transitions,
                (folder / s.name).stat().st_size,
            )
            for s in summaries
        ),
        holdout=config.holdout,
        timed=steps.timed,
        end_time=max(summary.end for summary in summaries) / (1e6 if steps.timed else 1),
        counts=counts,
        rejections=rejections,
    )


def _set_aside(refused: DataFrame, counts: dict[str, int], tolerance: float, folder: Path) -> dict[str, int]:
    """Write the refused episodes where the user can read them, and stop if there are too many."""
    shown = {
        "episode": "episode",
        "sequence_number": "order",
        "action": "action_index",
        "logged_reward": "reward",
        "propensity": "propensity",
    }
    refused = refused.select(
        F.col("rejected").alias("reason"),
        F.col("reason").isNotNull().alias("at_fault"),
        *(F.col(name).alias(label) for name, label in shown.items()),
        "state",
    ).persist()
    remove(folder)
    with atomically(folder) as draft:
        refused.coalesce(1).write.json(f"file://{draft}")
    example = F.min(F.when(F.col("at_fault"), F.to_json(F.struct("episode", "order", "reward", "propensity"))))
    reasons = refused.groupBy("reason").agg(F.count_distinct("episode").alias("episodes"), example.alias("example"))
    found = reasons.orderBy(F.desc("episodes"), "reason").collect()
    refused.unpersist()
    total = counts["rejected_episodes"] + counts["episodes"]
    if counts["rejected_episodes"] > tolerance * total or not counts["episodes"]:
        listed = "".join(f"\n  {row.episodes:,}: {row.reason}, as in {row.example:.200}" for row in found[:5])
        raise InputError(
            f"{counts['rejected_episodes']:,} of {total:,} episodes cannot be used, and logs.max_rejected "
            f"allows {100 * tolerance:g}%. Their rows are in {folder}.{listed}"
        )
    return {row.reason: row.episodes for row in found}


def _summarize(written: DataFrame, layout: Layout) -> list[Row]:
    """One row per file, held-out files first."""
    acted, ending = F.col("acted"), F.col("ending")
    transition = acted & (ending <= int(Ending.TERMINAL))
    dimensions = [F.when(acted, F.col("action")[index]) for index in range(len(layout.low))]
    return sorted(
        written.groupBy(F.col("_metadata.file_name").alias("name"))
        .agg(
            F.count("*").alias("rows"),
            F.count_if(ending != int(Ending.NONE)).alias("episodes"),
            F.count_if(transition).alias("transitions"),
            F.count_if(ending == int(Ending.TERMINAL)).alias("terminal_episodes"),
            F.count_if(ending == int(Ending.RUNNING)).alias("unfinished_episodes"),
            F.count_if((F.col("ordinal") == 0) & ~transition).alias("episodes_without_transition"),
            F.count_if(acted & F.isnan("propensity")).alias("rows_without_propensity"),
            (F.max("ordinal") + 1).alias("longest"),
            F.max("sequence_number").alias("end"),
            F.array(*map(F.min, dimensions)).alias("low"),
            F.array(*map(F.max, dimensions)).alias("high"),
        )
        .collect()
    )


def _with_bounds(layout: Layout, training: list[Row]) -> Layout:
    low, high = list(layout.low), list(layout.high)
    for index in (index for index, bound in enumerate(layout.low) if math.isnan(bound)):
        low[index] = min((s.low[index] for s in training if s.low[index] is not None), default=0.0)
        high[index] = max((s.high[index] for s in training if s.high[index] is not None), default=0.0)
        name = layout.action_fields[index].name
        require(low[index] < high[index], f"the action {name!r} is always {low[index]:g}: give logs.action_bounds.")
    return replace(layout, low=tuple(low), high=tuple(high))
