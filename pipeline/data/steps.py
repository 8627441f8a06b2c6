"""Log rows, under the config's column mapping, as steps: fixed columns, and the reason to refuse a bad row."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.config import Config
from pipeline.config.logs import Logs
from pipeline.data.actions import Actions, encode_actions
from pipeline.data.fields import declared_type, has_infinity, natural, stored, survey
from pipeline.data.pictures import decoded, survey_pictures
from pipeline.data.values import NAN, Path, Table, Value, first_reason, padded, strings
from pipeline.errors import InputError, require, suggestion
from pipeline.schema import Layout, metric_column, policy_column


class Steps(NamedTuple):
    frame: DataFrame
    layout: Layout  # Nothing in it is fitted yet.
    timed: bool  # `sequence_number` is a time, in microseconds.


def to_steps(frame: DataFrame, config: Config) -> Steps:
    logs, table = config.logs, Table(frame)
    named = {
        key: table.scalar(name, f"logs.{key}")
        for key in ("episode", "order", "id", "reward", "propensity", "terminal", "truncated")
        if (name := getattr(logs, key))
    }
    metrics = [table.scalar(name, "logs.metrics") for name in logs.metrics]
    shown = [table.find(name, "logs.images") for name in logs.images]
    state = survey(
        table,
        [path for path in _state_paths(table, logs, config.policy_columns) if path not in shown],
        config.features.types,
    )
    pictures = survey_pictures(table, shown)
    require(bool(state or pictures), "logs.state: these columns hold no values.")
    actions = encode_actions(table, logs, config.features.types)
    allowed_path = table.find(logs.allowed, "logs.allowed") if logs.allowed and "allowed" in actions.columns else ()
    layout = Layout(
        state=state,
        pictures=pictures,
        frames=logs.frames if pictures and logs.episode else 1,
        metrics=tuple(logs.metrics),
        allowed_path=allowed_path,
        **actions.layout,
    )
    for key in config.features.types:
        fields = (*layout.state, *layout.action_fields)
        known = any(declared_type(field, {key: "found"}) for field in fields)
        require(known, f"features.types: there is no feature {key!r}. {suggestion(key, (f.name for f in fields))}")

    content = {
        "state": F.array(*(stored(table.at(field.path), field) for field in state)).cast("array<float>"),
        **({"decoded": decoded(table, pictures)} if pictures else {}),
        **actions.columns,
        "reward": _number(named["reward"], missing=NAN),
        **{metric_column(i): _number(value, missing=0.0) for i, value in enumerate(metrics)},
        "propensity": _number(named["propensity"], missing=NAN) if logs.propensity else F.lit(NAN),
        **{flag: _flag(named[flag]) if flag in named else F.lit(False) for flag in ("terminal", "truncated")},
        **_for_evaluation(table, config, layout, actions),
    }
    identity = named.get("episode") or named.get("id")
    order, timed = _order(frame, named["order"]) if logs.episode else (F.lit(0).cast("long"), False)
    steps = frame.select(
        (identity.text() if identity else _content_key(table, logs, layout, named["reward"])).alias("episode"),
        order.alias("sequence_number"),
        *(expression.alias(name) for name, expression in content.items()),
    ).withColumn("fingerprint", F.xxhash64(*content))

    episode = F.coalesce("episode", F.concat(F.lit("(no id) "), F.hex("fingerprint")))
    if not identity:  # Equal rows are separate decisions, so number them.
        repeat = F.row_number().over(Window.partitionBy("episode").orderBy("fingerprint"))
        episode = F.concat_ws("-", "episode", repeat.cast("string"))
    reward = F.when(F.col("acted"), F.col("reward")).otherwise(0.0)
    if logs.reward_bonus:
        bonuses = F.lit([logs.reward_bonus.get(name, 0.0) for name in layout.actions])
        reward += F.when(F.col("acted"), F.get(bonuses, "action")).otherwise(0.0)
    steps = steps.withColumn("reason", first_reason(_checks(logs, layout, actions)))
    if pictures:
        found = {"picture": F.col("decoded.bytes"), "reason": F.coalesce("reason", "decoded.problem")}
        steps = steps.withColumns(found).drop("decoded")
    return Steps(
        steps.withColumns({"episode": episode, "reward": reward, "logged_reward": F.col("reward")}), layout, timed
    )


def _checks(logs: Logs, layout: Layout, actions: Actions) -> dict[str, Column]:
    acted, reward, propensity = F.col("acted"), F.col("reward"), F.col("propensity")
    metrics = {name: F.col(metric_column(i)) for i, name in enumerate(logs.metrics)}

    def not_finite(number: Column) -> Column:
        return number.isNull() | ~(F.abs(number) < float("inf"))  # Spark sorts NaN above infinity.

    continuous = layout.kind == "continuous"
    in_range = (propensity > 0) & (propensity < float("inf") if continuous else propensity <= 1)
    checks = {
        "the episode has no id" if logs.episode else "the decision has no id": F.col("episode").isNull(),
        "logs.order is missing, or is neither a number nor a time such as 2025-01-31T12:00:00Z": not_finite(
            F.col("sequence_number")
        ),
        "a state feature is infinite": has_infinity(F.col("state")),
        **actions.checks,
        "the row has no action": ~acted & F.lit(not logs.episode),
        "the reward is not a finite number": acted & not_finite(reward),
        **{f"the metric {name} is not a finite number": not_finite(value) for name, value in metrics.items()},
        (
            "an end marker (a row with no action) has a reward or metric, which "
            "belongs on the row of the action that earned it"
        ): ~acted & F.exists(F.array(reward, *metrics.values()), lambda x: F.nanvl(x, F.lit(0.0)) != 0),
        f"the propensity is not {'a positive density' if continuous else 'in (0, 1]'}": acted
        & ~F.isnan(propensity)
        & ~F.coalesce(in_range, F.lit(False)),
        "an ending flag is neither true nor false": F.col("terminal").isNull() | F.col("truncated").isNull(),
        "the row is both terminal and truncated": F.col("terminal") & F.col("truncated"),
    }
    if "allowed" in actions.columns:
        checks["the logged action is not among the allowed ones"] = acted & ~F.coalesce(
            F.get("allowed", "action"), F.lit(False)
        )
    return checks


def _state_paths(table: Table, logs: Logs, policy_columns: list[str]) -> list[Path]:
    """A glob leaves out the columns that have another role, and those that a derived one is made from."""
    roles = (
        logs.episode,
        logs.id,
        logs.reward,
        logs.propensity,
        logs.allowed,
        logs.terminal,
        logs.truncated,
        logs.policy,
        logs.time,
    )
    taken = {name.casefold() for name in (*roles, *logs.action, *logs.metrics, *policy_columns) if name}
    for name, expression in reversed(logs.derive.items()):
        if name.casefold() in taken:
            taken |= {quoted or word for quoted, word in re.findall(r"`([^`]+)`|(\w+)", expression.casefold())}
    paths: list[Path] = []
    for name in logs.state:
        require(
            name.casefold() not in map(str.casefold, (logs.reward, *logs.action)),
            f"logs.state: {name!r} is not known before the decision.",
        )
        if name in table.types or not set("*?[") & set(name):
            paths.append(table.find(name, "logs.state"))
            continue
        matches = [c for c in table.types if fnmatchcase(c.casefold(), name.casefold()) and c.casefold() not in taken]
        require(bool(matches), f"logs.state: no column matches {name!r}. {suggestion(name, table.types)}")
        paths += [(match,) for match in sorted(matches, key=natural)]
    return paths


def _number(value: Value, missing: float) -> Column:
    """Null where the value is there, but is not a number."""
    if isinstance(value.type, T.StringType):
        return F.when(value.text().isNull(), missing).otherwise(F.nanvl(value.number(), F.lit(missing)))
    return F.coalesce(F.nanvl(value.number(), F.lit(missing)), F.lit(missing))


def _flag(value: Value) -> Column:
    return F.when(value.text().isNull(), False).otherwise(value.text().try_cast("boolean"))


def _order(frame: DataFrame, value: Value) -> tuple[Column, bool]:
    if isinstance(value.type, T.IntegralType):
        return value.column.cast("long"), False
    if isinstance(value.type, T.NumericType):
        return value.number(), False
    if isinstance(value.type, T.StringType):
        text = value.text()
        present, whole, numbers = frame.agg(
            F.count(text), F.count(text.try_cast("long")), F.count(value.number())
        ).collect()[0]
        if 2 * numbers >= present:
            return text.try_cast("long" if whole == numbers else "double"), False
    return F.unix_micros(value.column.try_cast("timestamp")), True


def _content_key(table: Table, logs: Logs, layout: Layout, reward: Value) -> Column:
    """Stands in for an id. It uses no stored code, so that a row stays in its split as the logs grow."""
    values = [(table.at(field.path), field.levels) for field in layout.state]
    features = [value.number().cast("float") if levels is None else value.text() for value, levels in values]
    actions = [table.at(table.find(name, "logs.action")).text() for name in logs.action]
    return F.hex(
        F.xxhash64(
            *features, *(table.at(picture.path).column for picture in layout.pictures), *actions, reward.number()
        )
    )


def _for_evaluation(table: Table, config: Config, layout: Layout, actions: Actions) -> dict[str, Column]:
    columns = {"continued": F.lit(False)}
    if name := config.logs.policy:
        columns["made_by"] = F.coalesce(table.scalar(name, "logs.policy").text(), F.lit(""))
    if name := config.evaluate.segment:
        columns["segment"] = F.coalesce(table.scalar(name, "evaluate.segment").text(), F.lit("(missing)"))
    for index, name in enumerate(config.policy_columns):
        value = table.at(table.find(name, "evaluate.policies"))
        if not value.nested:  # The probability or density of the logged action alone.
            columns[policy_column(index)] = F.coalesce(value.number(), F.lit(NAN))
            continue
        if layout.kind == "continuous":
            raise InputError(f"evaluate.policies: {name!r} must hold the density of the logged action.")
        if isinstance(value.type, T.ArrayType):
            shares = value.column.cast("array<float>")
            if actions.offered is not None:
                shares = _by_name(shares, actions.offered, layout.actions)
        else:
            shares = F.array(*(value.at((action,)).number().cast("float") for action in layout.actions))
        known = F.transform(shares, lambda share: F.coalesce(share, F.lit(0).cast("float")))
        columns[policy_column(index)] = padded(known, layout.choices, 0)
    return columns


def _by_name(shares: Column, offered: Column, names: tuple[str, ...]) -> Column:
    """From the order of a row's allowed actions to the order of `names`."""
    listed = F.coalesce(offered, strings(names))
    return F.transform(strings(names), lambda name: F.get(shares, F.array_position(listed, name).cast("int") - 1))
