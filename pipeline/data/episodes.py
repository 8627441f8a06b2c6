"""Sorted rows as episodes: repeats dropped, endings marked, and a bad episode refused whole."""

from typing import NamedTuple

import numpy as np

from pipeline.data.rows import Checks, Columns, Recipe
from pipeline.schema import Array, Ending

_NOT_CONTENT = ("episode", "draw", "time", "continued", "cut")  # A row that is sent again may be stamped again.


class Episodes(NamedTuple):
    columns: Columns
    duplicates: int  # The rows that were dropped.
    reasons: list[str]
    fault: Array  # [n] Why the row itself is refused, as an index of `reasons`; or -1.
    rejected: Array  # [n] Likewise its episode's first fault.


def to_episodes(columns: Columns, checks: Checks, recipe: Recipe) -> Episodes:
    """The rows must be whole episodes, sorted by episode and order."""
    size = len(columns["episode"])
    fault = _first(checks, size)
    first = np.append(True, columns["episode"][1:] != columns["episode"][:-1])
    repeated = ~first & np.append(False, columns["sequence_number"][1:] == columns["sequence_number"][:-1])
    if repeated.any():
        kept = _distinct(columns, repeated, fault)
        columns, fault = {name: column[kept] for name, column in columns.items()}, fault[kept]
        first, repeated = first[np.sort(kept)], repeated[np.sort(kept)]

    starts, episode, last = np.flatnonzero(first), np.cumsum(first) - 1, np.append(first[1:], True)
    order, terminal, truncated = columns["sequence_number"], columns["terminal"], columns["truncated"]
    unflagged = np.where(columns.get("cut", False), Ending.RUNNING, recipe.unflagged)
    flagged = np.select([terminal | (not recipe.episodic), truncated], [Ending.TERMINAL, Ending.TRUNCATED], unflagged)
    ending, unit = (flagged * last).astype(np.int8), 1e6 if recipe.timed else 1.0
    with np.errstate(invalid="ignore"):
        columns |= {
            "ending": ending,
            "ordinal": (np.arange(len(first)) - starts[episode]).astype(np.int32),
            "time_since_first": (order - order[starts][episode]) / unit,
            "time_diff": np.where(last, 1.0, (np.roll(order, -1) - order) / unit),
        }
    more = {
        f"two different rows have the same {'episode and order' if recipe.episodic else 'id'}": repeated,
        "rows follow an ending flag or an end marker (a row with no action)": ~last
        & (terminal | truncated | ~columns["acted"]),
    }
    if "allowed" in columns:
        remedy = "if it is terminal, say so with logs.terminal or logs.last_row"
        reason = f"a state that is not terminal allows no action ({remedy})"
        more[reason] = (ending != Ending.TERMINAL) & ~columns["allowed"].any(1)
    later = _first(more, len(first))
    fault = np.where((fault < 0) & (later >= 0), later + len(checks), fault)
    rejected, faulty = np.full(len(starts), -1), np.flatnonzero(fault >= 0)
    owners, earliest = np.unique(episode[faulty], return_index=True)
    rejected[owners] = fault[faulty[earliest]]
    return Episodes(columns, size - len(first), [*checks, *more], fault, rejected[episode])


def _first(checks: Checks, size: int) -> Array:
    fault = np.full(size, -1)
    for index, refused in reversed(list(enumerate(checks.values()))):
        fault[refused] = index
    return fault


def _distinct(columns: Columns, repeated: Array, fault: Array) -> Array:
    """Every row but the exact repeats. Different rows at one place are ordered by content, not by arrival."""
    tied = np.flatnonzero(repeated | np.append(repeated[1:], False))
    content = [np.cumsum(~repeated)[tied].astype(">i8"), fault[tied]]
    for name, column in columns.items():
        if name not in _NOT_CONTENT:
            values = np.unique(column[tied], return_inverse=True)[1] if column.dtype == object else column[tied]
            content.append(np.where(np.isnan(values), np.nan, values + 0) if values.dtype.kind == "f" else values)
    raw = np.hstack(
        [np.ascontiguousarray(part).reshape(len(tied), part.size // len(tied)).view(np.uint8) for part in content]
    )
    distinct = tied[np.unique(raw.view(f"V{raw.shape[1]}").ravel(), return_index=True)[1]]
    kept = np.delete(np.arange(len(repeated)), np.setdiff1d(tied, distinct))
    kept[np.isin(kept, distinct)] = distinct
    return kept
