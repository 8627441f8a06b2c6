"""Log rows under the config's column mapping: what they hold, and the columns that the executors need."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from pipeline.config import Config
from pipeline.config.logs import Logs
from pipeline.data.actions import allowed_column, declared_bounds, describe_actions, evident_kind
from pipeline.data.arrays import TOO_MANY_FIELDS, Path, is_list, lengths, unbundled
from pipeline.data.fields import Survey, declared_type
from pipeline.data.frames import gathered
from pipeline.data.items import Items, with_items
from pipeline.data.limits import MAX_FIELDS
from pipeline.data.pictures import decoded, survey_pictures
from pipeline.data.rows import Recipe
from pipeline.data.sources import made_from
from pipeline.data.survey import Seen
from pipeline.data.times import order_of
from pipeline.data.values import CONTINUED, CUT, TARGET, TIME, Table, Value, literal
from pipeline.errors import require, suggestion
from pipeline.schema import Ending, Field, Layout, metric_column, policy_column
from pipeline.serving.values import fold, text
from pipeline.text_files import format_of

_GLANCE = 300  # Rows that show which columns are plain numbers.


class Steps(NamedTuple):
    frame: DataFrame
    recipe: Recipe


def to_steps(frame: DataFrame, config: Config, items: Items | None, *, glance: bool) -> Steps:
    """With `glance`, the first rows spare most of the survey, and the recipe presumes the lengths of some lists."""
    logs, table = config.logs, Table(frame)
    named = {
        key: table.scalar(name, f"logs.{key}")
        for key in ("episode", "order", "id", "reward", "propensity", "terminal", "truncated", "policy")
        if (name := getattr(logs, key))
    }
    content = {
        "reward": named["reward"].number_or(float("nan")),
        **{metric_column(i): table.scalar(name, "logs.metrics").number_or(0.0) for i, name in enumerate(logs.metrics)},
        "propensity": named["propensity"].number_or(float("nan")) if logs.propensity else F.lit(float("nan")),
        **{flag: named[flag].flag() if flag in named else F.lit(False) for flag in ("terminal", "truncated")},
        **({"made_by": F.coalesce(named["policy"].text(), F.lit(""))} if logs.policy else {}),
    }
    if name := config.evaluate.segment:
        content["segment"] = F.coalesce(table.scalar(name, "evaluate.segment").text(), F.lit("(missing)"))
    for index, name in enumerate(config.policy_columns):
        content[policy_column(index)] = table.at(table.find(name, "evaluate.policies")).column
    if (allowed := allowed_column(table, logs)) is not None:
        content["allowed"] = allowed.column

    shown = [table.find(name, "logs.images") for name in logs.images]
    state = [path for path in _state_paths(table, config) if path not in shown]
    require(len(state) <= MAX_FIELDS, TOO_MANY_FIELDS)
    action = [table.find(name, "logs.action") for name in logs.action]
    seen = Seen(evident_kind(logs, table.at(action[0]), allowed), config.features.types)
    seen.state.quoted = seen.offered.quoted = _is_quoted(frame, named["reward"])
    unsettled, presumed = _glance(table, state, seen.state) if glance else (state, {})
    _survey(table, seen, unsettled, action, allowed)
    layout = Layout(
        state=seen.state.fields(logs.state, logs.day_first),
        pictures=survey_pictures(table, shown),
        frames=logs.frames if shown and logs.episode else 1,
        metrics=tuple(logs.metrics),
        allowed_path=table.find(str(logs.allowed), "logs.allowed") if allowed is not None else (),
        dsjson="dsjson" in (logs.format, *map(format_of, logs.path)),
        **describe_actions(logs, seen, table.at(action[0]), allowed),
    )
    layout = with_items(layout, logs, items)
    _check_names(config, layout)
    bounds = declared_bounds(logs, layout.action_fields) if layout.kind == "continuous" else []

    identity = named.get("episode") or named.get("id")
    order, timed = order_of(frame, named["order"], logs.day_first) if logs.episode else (F.lit(0).cast("long"), False)
    night = {"time": F.col(TIME), "continued": F.col(CONTINUED), "cut": F.col(CUT)} if logs.time else {}
    columns = {
        "episode": identity.text() if identity else _content_key(table, logs, layout, content["reward"]),
        "sequence_number": order,
        "target": F.col(TARGET) if logs.time else F.lit(0),
        "state": table.bundle(state),
        "action": table.bundle(action),
        **({"decoded": decoded(table, layout.pictures)} if shown else {}),
        **content,
        **night,
    }
    steps = frame.select(*(expression.alias(name) for name, expression in columns.items()))
    steps = steps.withColumn("nameless", F.col("episode").isNull())
    if identity:
        episode = F.coalesce("episode", F.concat(F.lit("(no id) "), F.hex(_hash(["state", "action", *content]))))
    else:  # Equal rows are separate decisions, so number them.
        repeat = F.row_number().over(Window.partitionBy("episode").orderBy(_hash(content)))
        episode = F.concat_ws("-", "episode", repeat.cast("string"))
    unflagged = {"terminal": Ending.TERMINAL, "truncated": Ending.PRESUMED_TRUNCATED, None: Ending.RUNNING}
    recipe = Recipe(
        layout=layout,
        state=state,
        action=action,
        presumed=presumed,
        episodic=bool(logs.episode),
        timed=timed,
        unflagged=unflagged[logs.last_row] if logs.episode else Ending.TERMINAL,
        bonus={str(text(name)): amount for name, amount in logs.reward_bonus.items()},
        bounds=bounds if logs.out_of_bounds == "refuse" else [],
    )
    return Steps(steps.withColumn("episode", episode), recipe)


def _hash(names: Iterable[str]) -> Column:
    return F.xxhash64(F.to_json(F.struct(*names)))  # Spark hashes no map.


def _state_paths(table: Table, config: Config) -> list[Path]:
    """A glob leaves out the columns that have another role, and those that a derived one is made from."""
    logs = config.logs
    for name in logs.state:
        require(
            fold(name) not in map(fold, (logs.reward, *logs.action)),
            f"logs.state: {name!r} is not known before the decision.",
        )
    roles = [logs.episode, logs.id, logs.reward, logs.propensity, logs.allowed, logs.terminal, logs.truncated]
    roles += [logs.policy, logs.time, *logs.action, *logs.metrics, *config.policy_columns]
    return table.find_all(logs.state, "logs.state", made_from(roles, logs.derive))


def _survey(table: Table, seen: Seen, state: list[Path], action: list[Path], allowed: Value | None) -> None:
    columns = [table.bundle(state).alias("state"), table.bundle(action).alias("action")]
    columns += [] if allowed is None else [allowed.column.alias("allowed")]
    look = partial(Seen(seen.kind, seen.state.types).see, state=state, action=action)
    for each in gathered(table.frame.select(columns), look):
        seen.add(each)


def _glance(table: Table, state: list[Path], survey: Survey) -> tuple[list[Path], dict[Path, int]]:
    """Adds to `survey` the plain numbers in the first rows, which most features are.

    Returns the columns that still need surveying, and the lengths of the lists that seem not to.
    """
    first = unbundled(table.frame.select(table.bundle(state)).limit(_GLANCE).toArrow()[0].combine_chunks(), state)
    survey.values |= {path: None for path, counts in Survey(survey.types).see(first).values.items() if counts is None}

    def is_settled(path: Path, kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return all(is_settled((*path, field.name), field.type) for field in kind)
        return path in survey.values

    presumed = {}
    for path, values in first.items():
        sizes = set(lengths(values).tolist()) if is_list(values) else set()
        if len(sizes) == 1 and all((*path, index) in survey.values for index in range(max(sizes) or 1)):
            presumed[path] = max(sizes)
    return [path for path in state if path not in presumed and not is_settled(path, first[path].type)], presumed


def _check_names(config: Config, layout: Layout) -> None:
    require(bool(layout.state or layout.pictures), "logs.state: these columns hold no values.")
    fields = (*layout.state, *layout.action_fields)
    for key in config.features.types:
        known = any(declared_type(field, {key: "found"}) for field in fields)
        require(known, f"features.types: there is no feature {key!r}. {suggestion(key, (f.name for f in fields))}")
    for name in config.logs.reward_bonus:
        known = text(name) in layout.actions
        require(known, f"logs.reward_bonus: there is no action {name!r}. {suggestion(name, layout.actions)}")


def _is_quoted(frame: DataFrame, value: Value) -> bool:
    return value.type == T.StringType() and not frame.where(value.number().isNotNull()).isEmpty()


def _content_key(table: Table, logs: Logs, layout: Layout, reward: Column) -> Column:
    """Stands in for an id. It uses no stored code, so that a row stays in its split as the logs grow."""
    features = [
        c for parent, alike in groupby(layout.state, lambda f: f.path[:-1]) for c in _raw(table, parent, [*alike])
    ]
    pictures = [table.at(picture.path).column for picture in layout.pictures]
    actions = [table.at(table.find(name, "logs.action")).text() for name in logs.action]
    return F.hex(F.xxhash64(*features, *pictures, *actions, reward, *[TIME] * bool(logs.time)))


def _raw(table: Table, parent: Path, fields: list[Field]) -> list[Column]:
    """A list hashes as its items would, so a long one, or a map, needs no expression for each."""
    whole = table.at(parent) if parent else None
    if whole is not None and fields[0].member:
        return [F.array_sort(whole.column)]
    if whole is not None and len(fields) > 100 and all(field.is_plain for field in fields):
        if isinstance(whole.type, T.ArrayType):
            return [whole.column.try_cast("array<float>")]
        if isinstance(whole.type, T.MapType):
            keys = literal(dict.fromkeys((field.path[-1] for field in fields), 0), "map<string,int>")
            return [F.map_values(F.map_zip_with(keys, whole.column.try_cast("map<string,float>"), lambda k, _, x: x))]
    values = [(table.at(field.path) if whole is None else whole.at(field.path[-1:]), field) for field in fields]
    return [v.number().cast("float") if f.is_plain else v.text() for v, f in values]
