"""Rewards and metrics that arrive later, joined to their decisions."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from pipeline.config.logs import Logs, Outcomes
from pipeline.config.section import seconds
from pipeline.data.files import File
from pipeline.data.sources import derived, filtered, made_from, read_source
from pipeline.data.times import time_of
from pipeline.data.values import TIME, Table
from pipeline.errors import InputError, require, suggestion
from pipeline.serving.values import fold

OUTCOMES = "logs.outcomes"
COUNT = "outcome_count"  # For outcomes that are only events, such as clicks.


def wait_of(logs: Logs) -> int | None:
    """In microseconds."""
    return round(seconds(logs.outcomes.wait) * 1e6) if logs.outcomes and logs.outcomes.wait else None


def read_outcomes(spark: SparkSession, source: Outcomes, files: Sequence[File]) -> DataFrame:
    """Not yet filtered."""
    frame = derived(read_source(spark, source, files, OUTCOMES, [source.key]), source.derive, OUTCOMES)
    if not source.time:
        return frame
    key = f"{OUTCOMES}.time"
    return frame.withColumn(TIME, time_of(frame, Table(frame).scalar(source.time, key), source.day_first, key))


def with_outcomes(frame: DataFrame, logs: Logs, files: Sequence[File]) -> DataFrame:
    """Each column that the reward or a metric needs is summed over a decision's outcomes. With none, it is 0."""
    assert logs.outcomes and logs.id
    source, decisions = logs.outcomes, Table(frame)
    table = Table(
        filtered(read_outcomes(frame.sparkSession, source, files), source, OUTCOMES).withColumn(COUNT, F.lit(1))
    )
    scored = [logs.reward, *logs.metrics]
    needed = made_from(scored, logs.derive) - {fold(source.key), fold(source.time or "")}
    names = [name for name in table.types if fold(name) in needed]
    require(bool(names), f"{OUTCOMES}: no column is the reward or a metric. {suggestion(logs.reward, table.types)}")

    values = [table.scalar(name, OUTCOMES).number_or(0.0).alias(f"_{index}") for index, name in enumerate(names)]
    outcome = F.struct((F.col(TIME) if source.time else F.lit(0)).alias("time"), *values)
    # With a time, a repeat is a row that was sent twice. Sorting makes the sum the same in any order.
    arrived = F.array_sort((F.collect_set if source.time else F.collect_list)(outcome))
    key, own = table.scalar(source.key, f"{OUTCOMES}.key").text(), decisions.scalar(logs.id, "logs.id").text()
    by_key = table.frame.groupBy(key.alias("__key")).agg(arrived.alias("__outcomes")).persist()
    if frame.select(own.alias("__key")).join(by_key, "__key", "semi").isEmpty():
        raise InputError(f"{OUTCOMES}.key: no outcome's {source.key!r} is the {logs.id!r} of any decision.")

    counted, wait = F.col("__outcomes"), wait_of(logs)
    if wait is not None:  # Later ones would favour old decisions, which have had longer to collect them.
        counted = F.filter(counted, lambda each: F.abs(each["time"] - F.col(TIME)) <= wait)

    def total(index: int, name: str) -> Column:
        summed = F.coalesce(F.aggregate(counted, F.lit(0.0), lambda sum_, each: sum_ + each[f"_{index}"]), F.lit(0.0))
        if name not in decisions:
            return summed
        require(
            fold(name) in map(fold, scored),
            f"the logs and the outcomes both have a column {name!r}. Give the outcomes' another name with "
            f"{OUTCOMES}.derive, and use that in logs.derive.",
        )
        return summed + decisions.scalar(name, OUTCOMES).number_or(0.0)

    joined = frame.join(by_key, own == F.col("__key"), "left")
    return joined.withColumns({name: total(i, name) for i, name in enumerate(names)}).drop("__key", "__outcomes")
