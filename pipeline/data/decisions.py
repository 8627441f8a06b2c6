"""The logs as the config describes them: derived, filtered, and joined to their outcomes."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession

from pipeline.config.logs import Logs
from pipeline.data.files import File
from pipeline.data.outcomes import with_outcomes
from pipeline.data.sources import derived, made_from, mentioned, read_source
from pipeline.data.times import time_of
from pipeline.data.values import TIME, Table
from pipeline.serving.values import fold


def read_decisions(spark: SparkSession, logs: Logs, files: Sequence[File]) -> DataFrame:
    """Not yet filtered. With outcomes, the columns that may need them are not yet derived."""
    frame = read_source(spark, logs, files, ids=[logs.episode, logs.id])
    frame = derived(frame, {name: sql for name, sql in logs.derive.items() if _is_early(name, logs)})
    if not logs.time:
        return frame
    return frame.withColumn(
        TIME, time_of(frame, Table(frame).scalar(logs.time, "logs.time"), logs.day_first, "logs.time")
    )


def completed(frame: DataFrame, logs: Logs, outcome_files: Sequence[File]) -> DataFrame:
    if not logs.outcomes:
        return frame
    late = {name: sql for name, sql in logs.derive.items() if not _is_early(name, logs)}
    return derived(with_outcomes(frame, logs, outcome_files), late)


def _is_early(name: str, logs: Logs) -> bool:
    needed = [logs.episode, logs.id, logs.time, *mentioned(logs.where or "")]
    return not logs.outcomes or fold(name) in made_from(needed, logs.derive)
