"""The action columns of a dataset, for each kind of action."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.config.logs import Logs
from pipeline.data.fields import MAX_LEVELS, has_infinity, leaves, levels, stored, survey
from pipeline.data.items import read_items
from pipeline.data.values import NAN, Path, Table, Value, padded, position, strings
from pipeline.errors import InputError, require, suggestion
from pipeline.schema import ActionKind, Field

MAX_CHOICES = MAX_LEVELS - 1
_CLEARLY_CONTINUOUS = 50  # Distinct fractional values.


class Actions(NamedTuple):
    layout: dict[str, Any]  # Fields of `Layout`.
    columns: dict[str, Column]  # `acted` and `action`; perhaps `allowed` and `candidates`.
    checks: dict[str, Column]  # Reason: when to refuse a row, in terms of the columns above.
    offered: Column | None = None  # Discrete: the names allowed in a row, in the order logged.


def encode_actions(table: Table, logs: Logs, types: Mapping[str, str]) -> Actions:
    paths = [table.find(name, "logs.action") for name in logs.action]
    action, allowed = table.at(paths[0]), _allowed(table, logs)
    kind = logs.action_kind or _infer_kind(table, logs, action, allowed)
    require(kind == "continuous" or len(paths) == 1, "logs.action: only continuous actions span several columns.")
    require(
        kind == "discrete" or not (logs.reward_bonus or logs.actions),
        "logs.actions and logs.reward_bonus need discrete actions.",
    )
    if kind == "continuous":
        require(allowed is None, "logs.allowed does not apply to continuous actions: use logs.action_bounds.")
        return _continuous(table, logs, paths)
    if kind == "discrete":
        return _discrete(table, logs, action, allowed, types)
    if allowed is None:
        raise InputError("parametric actions need logs.allowed: a column that lists each row's candidates.")
    return _parametric(table, action, allowed, types)


def _allowed(table: Table, logs: Logs) -> Value | None:
    if not logs.allowed:
        return None
    allowed = table.at(table.find(logs.allowed, "logs.allowed"))
    if isinstance(allowed.type, T.ArrayType):
        return allowed
    example = table.frame.select(allowed.text()).dropna().take(1)
    if example:
        raise InputError(
            f'logs.allowed: {logs.allowed!r} must hold lists such as ["a", "b"], not {example[0][0]!r:.80}.'
        )
    return None


def _infer_kind(table: Table, logs: Logs, action: Value, allowed: Value | None) -> ActionKind:
    if allowed is not None:
        return "parametric" if allowed.at((0,)).nested else "discrete"
    if logs.action_bounds or action.nested or len(logs.action) > 1:
        return "continuous"
    if logs.actions or logs.items or not isinstance(action.type, T.FractionalType):
        return "discrete"
    (names,) = levels(table.frame, [action.text()])
    if not any("." in name for name in names):
        return "discrete"
    require(
        len(names) > _CLEARLY_CONTINUOUS,
        f"logs.action holds {len(names)} different numbers, such as {names[0]}. "
        "Set logs.action_kind to discrete (only these may be chosen) or continuous.",
    )
    return "continuous"


def _discrete(table: Table, logs: Logs, action: Value, allowed: Value | None, types: Mapping[str, str]) -> Actions:
    require(not action.nested, "logs.action: a discrete action must be a single name or number.")
    offered = None if allowed is None else F.transform(allowed.column, lambda x: Value(x, allowed.at((0,)).type).text())
    names = logs.actions
    fields, items = read_items(table.frame.sparkSession, logs, types) if logs.items else ((), {})
    if names is None:
        mentioned = F.array(action.text())
        if offered is not None:
            mentioned = F.concat(mentioned, F.coalesce(offered, strings([])))
        (found,) = levels(table.frame.select(F.explode(mentioned).alias("name")), [F.col("name")])
        names = sorted(
            {*found, *items}, key=lambda name: (int(name) if re.fullmatch(r"-?\d+", name) else float("inf"), name)
        )
    require(bool(names), "logs.action: no row has an action.")
    require(len(set(names)) == len(names), "logs.actions lists an action twice.")
    require(len(names) <= MAX_CHOICES, f"logs.action has over {MAX_CHOICES:,} different values, the limit.")
    for name in logs.reward_bonus:
        require(name in names, f"logs.reward_bonus: there is no action {name!r}. {suggestion(name, names)}")
    columns = {
        "acted": action.text().isNotNull(),
        "action": F.coalesce(position(action.text(), names), F.lit(0)).cast("int"),
    }
    checks = {"the action is not among logs.actions": F.col("action") < 0}
    if offered is not None:
        mask = F.transform(strings(names), lambda name: F.coalesce(F.array_contains(offered, name), offered.isNull()))
        columns["allowed"] = mask
    if offered is not None and logs.actions:
        columns["unknown_allowed"] = F.size(F.array_except(offered, strings(names))) > 0
        checks["an allowed action is not among logs.actions"] = F.col("unknown_allowed")
    layout = {"actions": tuple(names), "choices": len(names), "action_is_text": isinstance(action.type, T.StringType)}
    if items:
        layout |= {"action_fields": fields, "items": tuple(items.get(name, (None,) * len(fields)) for name in names)}
    return Actions({"kind": "discrete", **layout}, columns, checks, offered)


def _parametric(table: Table, action: Value, allowed: Value, types: Mapping[str, str]) -> Actions:
    most = table.frame.agg(F.max(F.size(allowed.column))).collect()[0][0] or 0
    require(
        0 < most <= MAX_CHOICES,
        f"logs.allowed must list 1 to {MAX_CHOICES:,} candidates a row, but lists up to {most:,}.",
    )
    fields = survey(Table(table.frame.select(F.explode(allowed.column).alias("action"))), [("action",)], types)
    require(bool(fields), "logs.allowed: the candidates have no features.")

    def features(candidate: Value) -> Column:
        return F.array(*(stored(candidate.at(field.path[1:]), field) for field in fields))

    candidates = F.transform(allowed.column, lambda x: features(Value(x, allowed.at((0,)).type)))
    count = F.coalesce(F.size(allowed.column), F.lit(0))
    by_index = not action.nested and allowed.at((0,)).nested
    index = action.text().try_cast("int") if by_index else F.array_position(candidates, features(action)) - 1
    acted = action.text().isNotNull() if by_index else action.column.isNotNull()
    columns = {
        "acted": acted,
        "action": F.when(acted, F.coalesce(index, F.lit(-1))).otherwise(0).cast("int"),
        "allowed": F.transform(F.sequence(F.lit(1), F.lit(most)), lambda place: place <= count),
        "candidates": padded(F.flatten(candidates), most * len(fields), NAN),
    }
    checks = {"a candidate's feature is infinite": has_infinity(F.col("candidates"))}
    layout = {"action_fields": fields, "choices": most, "action_is_index": by_index}
    return Actions({"kind": "parametric", **layout}, columns, checks)


def _continuous(table: Table, logs: Logs, paths: list[Path]) -> Actions:
    fields = tuple(Field(path) for path in leaves(table, paths))
    require(bool(fields), "logs.action: no row has an action.")
    values = [table.at(field.path) for field in fields]
    acted = F.coalesce(*(value.text() for value in values)).isNotNull()
    action = F.array(*(F.when(acted, F.coalesce(value.number(), F.lit(NAN))).otherwise(0.0) for value in values))
    bounds = _declared_bounds(logs, fields)
    checks = {
        "the action is not a finite number in every dimension": F.exists("action", lambda x: ~(F.abs(x) < float("inf")))
    }
    for index, (low, high) in bounds.items():
        require(low < high, f"logs.action_bounds: {fields[index].name!r} needs a low bound below its high one.")
        if logs.out_of_bounds == "refuse":
            reason = f"{fields[index].name} is outside [{low:g}, {high:g}] (logs.out_of_bounds: clip would accept it)"
            checks[reason] = F.col("acted") & ~F.col("action")[index].between(low, high)
    # Bounds that are not declared stay NaN until the training split is known.
    lows, highs = zip(*(bounds.get(index, (NAN, NAN)) for index in range(len(fields))), strict=True)
    layout = {"kind": "continuous", "action_fields": fields, "low": lows, "high": highs}
    return Actions(layout, {"acted": acted, "action": action}, checks)


def _declared_bounds(logs: Logs, fields: tuple[Field, ...]) -> dict[int, tuple[float, float]]:
    if not isinstance(logs.action_bounds, dict):
        return dict.fromkeys(range(len(fields)), logs.action_bounds) if logs.action_bounds else {}
    bounds: dict[int, tuple[float, float]] = {}
    for name, limits in logs.action_bounds.items():
        named = [index for index, field in enumerate(fields) if field.answers_to(name)]
        require(
            bool(named),
            f"logs.action_bounds: no dimension is named {name!r}. {suggestion(name, (f.name for f in fields))}",
        )
        bounds |= dict.fromkeys(named, limits)
    return bounds
