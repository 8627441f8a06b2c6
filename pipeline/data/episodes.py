"""Steps into ordered episodes, with one shuffle and one sort.

Each episode has a `draw` in [0, 1), a hash of its id that ignores the run's seed. Episodes whose draw is
below the held-out share are held out. Parts are ranges of draws, so the dataset is one sequence in a
random order that depends neither on the order of the logs nor on how they were split into files.
"""

import math
from typing import NamedTuple

from pyspark.sql import DataFrame, Observation, Window
from pyspark.sql import functions as F

from pipeline.config.logs import Logs
from pipeline.data.steps import Steps
from pipeline.data.values import first_reason
from pipeline.schema import Ending

_SALT = "policyloop split 1"  # Changing it would let a stored model be judged on its training episodes.
_DRAWS = 1 << 53
_PART_BYTES = 32 << 20


class Partitioning(NamedTuple):
    """Parts numbered below `heldout` are held out."""

    holdout: float
    heldout: int
    training: int

    @classmethod
    def plan(cls, steps: Steps, rows: int, holdout: float) -> "Partitioning":
        layout = steps.layout
        row_bytes = (
            128
            + math.prod(layout.picture)
            + 4 * (len(layout.state) + layout.choices * len(layout.action_fields) * (not layout.items))
        )
        parts = rows * (row_bytes + layout.choices * bool(layout.allowed_path)) / _PART_BYTES
        return cls(holdout, math.ceil(parts * holdout), math.ceil(parts * (1 - holdout)))


def to_episodes(steps: Steps, logs: Logs, parts: Partitioning, counter: Observation) -> DataFrame:
    """Rows of refused episodes have a `rejected` reason. `counter` counts rows and episodes."""
    draw = F.col("hash") / _DRAWS
    part = F.floor(draw * (parts.heldout / parts.holdout if parts.heldout else 0))
    if parts.training:
        later = parts.heldout + F.floor((draw - parts.holdout) / (1 - parts.holdout) * parts.training)
        part = F.when(draw < parts.holdout, part).otherwise(later)
    frame = steps.frame.withColumn("hash", F.shiftrightunsigned(F.xxhash64(F.lit(_SALT), "episode"), 11))
    frame = frame.withColumn("part", part).repartition(4 * (parts.heldout + parts.training), "part")

    order, keys = F.col("sequence_number"), ("part", "hash", "episode")
    in_order = Window.partitionBy(*keys).orderBy(order, "fingerprint")
    whole = in_order.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing)
    repeated = F.coalesce(F.lag(order).over(in_order) == order, F.lit(False))
    frame = frame.withColumns(
        {"repeated": repeated, "duplicate": repeated & (F.lag("fingerprint").over(in_order) == F.col("fingerprint"))}
    )
    frame = frame.withColumn("duplicates", F.sum(F.col("duplicate").cast("long")).over(whole)).where(
        ~F.col("duplicate")
    )

    last, terminal = F.lead("episode").over(in_order).isNull(), F.col("terminal")
    unflagged = {"terminal": Ending.TERMINAL, "truncated": Ending.PRESUMED_TRUNCATED, None: Ending.RUNNING}[
        logs.last_row
    ]
    flagged = F.when(terminal, int(Ending.TERMINAL)).when(F.col("truncated"), int(Ending.TRUNCATED))
    ending = F.when(last, F.coalesce(flagged, F.lit(int(unflagged)))).otherwise(int(Ending.NONE))
    unit = 1e6 if steps.timed else 1.0
    frame = frame.withColumns(
        {
            "ending": (ending if logs.episode else F.lit(int(Ending.TERMINAL))).cast("byte"),
            "ordinal": F.row_number().over(in_order) - 1,
            "time_since_first": F.try_subtract(order, F.first(order).over(whole)) / unit,
            "time_diff": F.coalesce(F.try_subtract(F.lead(order).over(in_order), order) / unit, F.lit(1.0)),
            "draw": draw,
        }
    )
    checks = {
        f"two different rows have the same {'episode and order' if logs.episode else 'id'}": F.col("repeated"),
        "rows follow an ending flag or an end marker (a row with no action)": (F.col("ending") == int(Ending.NONE))
        & (terminal | F.col("truncated") | ~F.col("acted")),
    }
    if "allowed" in frame.columns:
        reason = (
            "a state that is not terminal allows no action (if it is terminal, "
            "say so with logs.terminal or logs.last_row)"
        )
        checks[reason] = (F.col("ending") != int(Ending.TERMINAL)) & ~F.array_contains("allowed", True)
    frame = frame.withColumn("reason", F.coalesce("reason", first_reason(checks)))
    frame = frame.withColumn("rejected", F.first("reason", ignorenulls=True).over(whole))
    first, rejected = F.col("ordinal") == 0, F.col("rejected").isNotNull()
    return frame.sortWithinPartitions(*keys, order).observe(
        counter,
        F.coalesce(F.sum(F.when(first, F.col("duplicates"))), F.lit(0)).alias("duplicate_rows"),
        F.count_if(rejected).alias("rejected_rows"),
        F.count_if(first & rejected).alias("rejected_episodes"),
        F.count_if(first & ~rejected).alias("episodes"),
    )
