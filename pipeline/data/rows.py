"""Raw log columns as the columns of a dataset, and the reasons to refuse a row. This runs on Spark's executors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.data.arrays import Path, codes, elements, encode, is_list, numbers, present, unbundled
from pipeline.errors import require
from pipeline.schema import UNSEEN, Array, Ending, Field, Layout, metric_column

Columns = dict[str, Array]
Checks = dict[str, Array]  # Reason: the rows that it refuses. The first that holds is given.
Raw = Mapping[str, pa.Array]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    layout: Layout  # Nothing in it is fitted yet.
    state: list[Path]  # What the raw structs `state` and `action` hold.
    action: list[Path]
    presumed: dict[Path, int]  # The lengths of lists of which only the first rows were surveyed.
    episodic: bool
    timed: bool  # `sequence_number` is a time, in microseconds.
    unflagged: Ending  # What a last row with no flag means.
    bonus: dict[str, float]
    bounds: list[tuple[float, float] | None]  # A continuous action beyond them is refused.

    @property
    def row_bytes(self) -> int:
        layout = self.layout
        described = 4 * len(layout.action_fields) * (layout.kind == "parametric")
        offered = layout.choices * (described + bool(layout.allowed_path))
        return 128 + math.prod(layout.picture) + 4 * len(layout.state) + offered


def to_columns(raw: Raw, recipe: Recipe) -> tuple[Columns, Checks]:
    layout, size = recipe.layout, len(raw["episode"])
    plain = ("episode", "draw", "reward", "metric_", "propensity", "segment", "made_by", "continued", "cut")
    columns = {name: _numpy(raw[name]) for name in raw if name.rstrip("0123456789") in plain}
    columns |= {flag: _numpy(raw[flag].fill_null(False)) for flag in ("terminal", "truncated")}
    columns |= {name: _numpy(raw[name].fill_null(0)) for name in ("sequence_number", "time") if name in raw}
    columns["state"] = encode(unbundled(raw["state"], recipe.state), layout.state, size)
    actions, about_actions = {"discrete": _discrete, "parametric": _parametric}.get(layout.kind, _continuous)(
        raw, recipe
    )
    columns |= actions | {name: _policy(raw, name, layout) for name in raw if name.startswith("policy_")}

    acted, reward, propensity = columns["acted"], columns["reward"], columns["propensity"]
    metrics = {name: columns[metric_column(index)] for index, name in enumerate(layout.metrics)}
    continuous, a_time = layout.kind == "continuous", "a time such as 2025-01-31T12:00:00Z"
    in_range = (propensity > 0) & (propensity < np.inf if continuous else propensity <= 1)
    checks = {
        f"the {'episode' if recipe.episodic else 'decision'} has no id": _numpy(raw["nameless"]),
        f"logs.order is missing, or is neither a number nor {a_time}": ~present(raw["sequence_number"])
        | ~np.isfinite(columns["sequence_number"]),
        f"logs.time is missing, or is not {a_time}": ~present(raw.get("time", raw["episode"])),
        "a state feature is infinite, or beyond 3e38": np.isinf(columns["state"]).any(1),
        **about_actions,
        "the row has no action": ~acted & (not recipe.episodic),
        "the reward is not a finite number (logs.derive can make one of text)": acted & ~np.isfinite(reward),
        **{f"the metric {name} is not a finite number": ~np.isfinite(value) for name, value in metrics.items()},
        (
            "an end marker (a row with no action) has a reward or metric, which "
            "belongs on the row of the action that earned it"
        ): ~acted & np.any([np.abs(value) > 0 for value in (reward, *metrics.values())], 0),
        f"the propensity is not {'a positive density' if continuous else 'in (0, 1]'}": acted
        & ~np.isnan(propensity)
        & ~in_range,
        "an ending flag is neither true nor false": ~present(raw["terminal"]) | ~present(raw["truncated"]),
        "the row is both terminal and truncated": columns["terminal"] & columns["truncated"],
    }
    if "allowed" in columns:
        known = (columns["action"] >= 0) & (columns["action"] < layout.choices)
        among = known & columns["allowed"][np.arange(size), columns["action"] * known]
        checks["the logged action is not among the allowed ones"] = acted & ~among
    if layout.pictures:
        columns["picture"], problems = map(_numpy, raw["decoded"].flatten())
        checks |= {problem: problems == problem for problem in sorted(set(problems) - {None})}

    bonus = np.array([recipe.bonus.get(name, 0.0) for name in layout.actions])[columns["action"]] if recipe.bonus else 0
    return columns | {"logged_reward": reward, "reward": np.where(acted, reward + bonus, 0.0)}, checks


def _numpy(array: pa.Array) -> Array:
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _discrete(raw: Raw, recipe: Recipe) -> tuple[Columns, Checks]:
    names = recipe.layout.actions
    code = codes(raw["action"].field(0), names)
    columns = {"acted": ~np.isnan(code), "action": np.nan_to_num(code).astype(np.int32)}
    checks = {"the action is not among logs.actions": code == UNSEEN}
    if "allowed" in raw:
        row, _, values = elements(raw["allowed"])
        offered, allows_all = codes(values, names), ~present(raw["allowed"])
        allowed = np.repeat(allows_all[:, None], len(names), 1)
        allowed[row[offered >= 0], offered[offered >= 0].astype(int)] = True
        columns |= {"allowed": allowed, "allows_all": allows_all}
        checks["an allowed action is not among logs.actions"] = np.isin(np.arange(len(code)), row[offered == UNSEEN])
    return columns, checks


def _parametric(raw: Raw, recipe: Recipe) -> tuple[Columns, Checks]:
    layout, action = recipe.layout, raw["action"].field(0)
    row, position, values = elements(raw["allowed"])
    allowed = np.zeros((len(action), layout.choices), bool)
    candidates = np.full((*allowed.shape, len(layout.action_fields)), np.nan, np.float32)
    allowed[row, position] = True
    candidates[row, position] = encode({("action",): values}, layout.action_fields, len(row))
    if layout.action_is_index:
        code = codes(action, map(str, range(layout.choices)))
        acted, index = ~np.isnan(code), np.nan_to_num(code)
    else:
        chosen = encode({("action",): action}, layout.action_fields, len(action))[:, None]
        same = allowed & ((candidates == chosen) | (np.isnan(candidates) & np.isnan(chosen))).all(2)
        acted = present(action)
        index = np.where(same.any(1), same.argmax(1), UNSEEN) * acted
    flat = candidates.reshape(len(action), -1)
    columns = {"acted": acted, "action": index.astype(np.int32), "allowed": allowed, "candidates": flat}
    return columns, {"a candidate's feature is infinite": np.isinf(flat).any(1)}


def _continuous(raw: Raw, recipe: Recipe) -> tuple[Columns, Checks]:
    layout, given, size = recipe.layout, unbundled(raw["action"], recipe.action), len(raw["action"])
    action = encode(given, layout.action_fields, size, np.float64)
    acted = ~np.isnan(action).all(1)
    if np.isnan(action).any():  # Text that is no number is a bad action, not a missing one.
        acted = ~np.isnan(encode(given, [Field(field.path, ()) for field in layout.action_fields], size)).all(1)
    action[~acted] = 0
    checks = {"the action is not a finite number in every dimension": ~np.isfinite(action).all(1)}
    for field, values, bounds in zip(layout.action_fields, action.T, recipe.bounds, strict=False):
        if bounds:
            low, high = bounds
            reason = f"{field.name} is outside [{low:g}, {high:g}] (logs.out_of_bounds: clip would accept it)"
            checks[reason] = acted & ((values < low) | (values > high))
    return {"acted": acted, "action": action}, checks


def _policy(raw: Raw, name: str, layout: Layout) -> Array:
    """[n] the probability or density of the logged action, or [n, A] every action's probability."""
    given = raw[name]
    if not pa.types.is_nested(given.type):
        return numbers(given, Field((name,), lenient=True)).astype(float)
    require(layout.kind != "continuous", "evaluate.policies: a column must hold the density of the logged action.")
    keys = range(layout.choices) if is_list(given) or not layout.actions else layout.actions
    shares = encode({(name,): given}, [Field((name, key), lenient=True) for key in keys], len(given))
    if is_list(given) and layout.actions and "allowed" in raw:  # They are in the order of the row's allowed actions.
        row, position, values = elements(raw["allowed"])
        offered, listed = codes(values, layout.actions), shares.copy()
        known = (offered >= 0) & (position < layout.choices)
        shares[present(raw["allowed"])] = 0
        shares[row[known], offered[known].astype(int)] = listed[row[known], position[known]]
    return np.asarray(np.nan_to_num(shares, posinf=np.inf))
