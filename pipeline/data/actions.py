"""What kind of actions the logs hold, and which."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pyspark.sql import types as T

from pipeline.config.logs import Logs
from pipeline.data.fields import in_order
from pipeline.data.limits import MAX_CANDIDATE_VALUES, MAX_CHOICES
from pipeline.data.survey import Seen
from pipeline.data.values import Table, Value
from pipeline.errors import InputError, require, suggestion
from pipeline.schema import ActionKind, Field
from pipeline.serving.values import text

_CLEARLY_CONTINUOUS = 50  # Distinct fractional values.


def allowed_column(table: Table, logs: Logs) -> Value | None:
    if not logs.allowed:
        return None
    allowed = table.at(table.find(logs.allowed, "logs.allowed"))
    if isinstance(allowed.type, T.ArrayType):
        return allowed
    for (example,) in table.frame.select(allowed.text()).dropna().take(1):
        raise InputError(f'logs.allowed: {logs.allowed!r} must hold lists such as ["a", "b"], not {example!r:.80}.')
    return None


def evident_kind(logs: Logs, action: Value, allowed: Value | None) -> ActionKind | None:
    """None if the action's values must tell."""
    kind = logs.action_kind
    if kind is None and allowed is not None:
        kind = "parametric" if allowed.at((0,)).nested else "discrete"
    elif kind is None and (logs.action_bounds or action.nested or len(logs.action) > 1):
        kind = "continuous"
    elif kind is None and (logs.actions or logs.items or not isinstance(action.type, T.FractionalType)):
        kind = "discrete"
    require(kind == "continuous" or len(logs.action) == 1, "logs.action: only continuous actions span several columns.")
    require(kind != "discrete" or not action.nested, "logs.action: a discrete action must be a single name or number.")
    require(
        kind != "continuous" or allowed is None,
        "logs.allowed does not apply to continuous actions: use logs.action_bounds.",
    )
    require(
        kind != "parametric" or allowed is not None,
        "parametric actions need logs.allowed: a column that lists each row's candidates.",
    )
    return kind


def describe_actions(logs: Logs, seen: Seen, action: Value, allowed: Value | None) -> dict[str, Any]:
    """Fields of `Layout`."""
    logged = Counter(next(iter(seen.action.values.values()), None))
    kind = seen.kind or _kind_of(logged)
    require(
        kind == "discrete" or not (logs.reward_bonus or logs.actions or logs.items),
        "logs.actions, logs.items and logs.reward_bonus need discrete actions.",
    )
    if kind == "continuous":
        fields = tuple(Field(path, lenient=True) for path in in_order(seen.action.values, logs.action))
        require(bool(fields), "logs.action: no row has an action.")
        return {"kind": kind, "action_fields": fields}
    if kind == "parametric":
        by_index = not action.nested and allowed is not None and allowed.at((0,)).nested
        return {"kind": kind, "action_is_index": by_index, **_parametric(logs, seen)}
    if not logs.actions:
        _refuse_misspellings(logged)
    names = action_names(logs, {*logged, *(seen.offered.values.get(("action",)) or ())})
    return {"kind": kind, "actions": names, "choices": len(names), "action_is_text": action.type == T.StringType()}


def action_names(logs: Logs, found: Iterable[str]) -> tuple[str, ...]:
    names = [str(text(name)) for name in logs.actions or ()] or sorted(
        found, key=lambda name: (int(name) if re.fullmatch(r"-?\d{1,30}", name) else float("inf"), name)
    )
    require(bool(names), "logs.action: no row has an action.")
    require(len(set(names)) == len(names), "logs.actions lists an action twice.")
    require(len(names) <= MAX_CHOICES, f"logs.action has over {MAX_CHOICES:,} different values, the limit.")
    return tuple(names)


def _kind_of(logged: Mapping[str, int]) -> ActionKind:
    if not any("." in name or "e-" in name for name in logged):
        return "discrete"
    require(
        len(logged) > _CLEARLY_CONTINUOUS,
        f"logs.action holds {len(logged)} different numbers, such as {min(logged)}. "
        "Set logs.action_kind to discrete (only these may be chosen) or continuous.",
    )
    return "continuous"


def _refuse_misspellings(logged: Counter[str]) -> None:
    """A slip would become an action of its own, which a policy could then serve. Ids may well differ in case."""
    usual: dict[str, str] = {}
    for name, count in logged.most_common() if len(logged) <= 100 else ():
        first = usual.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        require(
            len(name) < 2 or 10 * count > logged[first],
            f"logs.action is {name!r} in {count:,} rows and {first!r} in {logged[first]:,}. If these are one "
            "action, spell them alike with logs.derive. If they are two, list every action in logs.actions.",
        )


def _parametric(logs: Logs, seen: Seen) -> dict[str, Any]:
    fields, most = seen.offered.fields(["action"], logs.day_first), seen.most
    require(
        0 < most <= MAX_CHOICES,
        f"logs.allowed must list 1 to {MAX_CHOICES:,} candidates a row, but lists up to {most:,}.",
    )
    require(bool(fields), "logs.allowed: the candidates have no features.")
    require(
        most * len(fields) <= MAX_CANDIDATE_VALUES,
        f"logs.allowed: {most:,} candidates of {len(fields):,} features are over {MAX_CANDIDATE_VALUES:,} values "
        "a row, the limit. If the candidates are items of a catalogue, give their features in logs.items.",
    )
    return {"action_fields": fields, "choices": most}


def declared_bounds(logs: Logs, fields: Sequence[Field]) -> list[tuple[float, float] | None]:
    declared = logs.action_bounds
    bounds = [declared if isinstance(declared, tuple) else None] * len(fields)
    for name, limits in declared.items() if isinstance(declared, dict) else ():
        require(
            any(field.answers_to(name) for field in fields),
            f"logs.action_bounds: no dimension is named {name!r}. {suggestion(name, (f.name for f in fields))}",
        )
        bounds = [limits if field.answers_to(name) else old for field, old in zip(fields, bounds, strict=True)]
    for field, pair in zip(fields, bounds, strict=True):
        require(
            not pair or pair[0] < pair[1], f"logs.action_bounds: {field.name!r} needs a low bound below its high one."
        )
    return bounds
