"""Other tools' logs, as one row a step."""

import re

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.data.batches import FILE, LINE
from pipeline.data.values import column
from pipeline.errors import require

RLLIB_COLUMNS = {"eps_id", "obs", "actions", "rewards"}
_REAGENT_COLUMNS = {"mdp_id", "sequence_number", "state_features", "next_state_features", "time_diff"}
_OF_A_DECISION = re.compile(r"(?i)(^|_)(actions?|rewards?|metrics|episode_value)(_|$)")


def adapted(frame: DataFrame, dsjson: bool) -> DataFrame:
    names = set(frame.columns)
    if dsjson:
        low, high = frame.agg(F.min("pdrop"), F.max("pdrop")).collect()[0]
        require(
            low == high,
            f"the DSJSON events have different pdrop, from {low} to {high}, so they would need weights, which "
            "are not supported. Give logs in which every event was as likely to be kept.",
        )
        return frame.drop("pdrop")
    require(
        not {"type", "policy_batches"} <= names, "RLlib's MultiAgentBatch is not supported: log one agent's batches."
    )
    if names >= _REAGENT_COLUMNS and not any(re.search("terminal|truncated|done", name.lower()) for name in names):
        return _with_end_markers(frame)
    return _rllib(frame) if names >= RLLIB_COLUMNS else frame


def _with_end_markers(frame: DataFrame) -> DataFrame:
    """ReAgent's timeline drops each episode's last row, whose state lives on as the next state of the one before."""
    order = F.col("sequence_number")
    last = frame.withColumn("__last", order == F.max(order).over(Window.partitionBy("mdp_id"))).where("__last")
    final = {"state_features": F.col("next_state_features"), "sequence_number": order + F.col("time_diff")}
    of_a_decision = [name for name in frame.columns if _OF_A_DECISION.search(name)]
    markers = last.where(F.col("next_state_features").isNotNull()).withColumns(final).drop("__last", *of_a_decision)
    return frame.unionByName(markers, allowMissingColumns=True)


def _rllib(frame: DataFrame) -> DataFrame:
    """A SampleBatch holds a list for each column. Steps with no `t` are in the order of their files and lines."""
    types = {field.name: field.dataType for field in frame.schema}
    batched = isinstance(types["rewards"], T.ArrayType)
    if isinstance(types["obs"], T.StringType | T.BinaryType):
        packed = F.col("obs").cast("string").startswith("BCJN")  # An LZ4 frame, in base64.
        require(
            not batched and frame.where(packed).isEmpty(),
            "the observations in these RLlib logs are pickled, and unpickling a log could run any code. "
            "Write them again with output_compress_columns=[].",
        )
    place = [F.col(FILE), F.col(LINE)]
    if batched:
        lists = [name for name, kind in types.items() if isinstance(kind, T.ArrayType)]
        frame = frame.select(FILE, LINE, F.posexplode(F.arrays_zip(*map(column, lists))).alias("__step", "step"))
        frame = frame.select(FILE, LINE, "__step", "step.*")
        place.append(F.col("__step"))
    if "t" not in map(str.lower, types):
        frame = frame.withColumn("t", F.row_number().over(Window.partitionBy("eps_id").orderBy(*place)) - 1)
    return frame.drop("__step")
