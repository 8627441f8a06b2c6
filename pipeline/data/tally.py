"""What was found in some rows. Tallies of parts add up to that of a dataset."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from pipeline.data.episodes import Episodes
from pipeline.data.rows import Columns
from pipeline.schema import Array, Ending, Field, Layout


@dataclass
class Tally:
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # By group, and then by name.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    reward: float = 0.0  # The sum.
    examples: dict[str, str] = field(default_factory=dict)  # Of each reason for refusing.

    def __getitem__(self, group: str) -> dict[str, int]:
        return self.counts.get(group, {})

    def add(self, other: "Tally") -> None:
        for group, counts in other.counts.items():
            ours = self.counts.setdefault(group, {})
            ours.update({name: ours.get(name, 0) + count for name, count in counts.items()})
        self.reward += other.reward
        for name, limits in other.ranges.items():
            self.span(name, np.array([*limits, *self.ranges.get(name, ())]))
        self.examples |= {why: min(text, self.examples.get(why, text)) for why, text in other.examples.items()}

    def span(self, name: str, values: Array) -> None:
        if len(values):
            self.ranges[name] = (float(values.min()), float(values.max()))

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total


def group_of(column: str, field: Field) -> str:
    """The group that counts a field's values, by level if it has them."""
    return f"{column} {json.dumps(field.path)}"


def tally_part(found: Episodes, accepted: Columns, layout: Layout, heldout: bool) -> Tally:
    acted, ending, propensity = accepted["acted"], accepted["ending"], accepted["propensity"]
    transition, refused = acted & (ending <= Ending.TERMINAL), found.rejected >= 0
    reasons = found.rejected[refused & (found.columns["ordinal"] == 0)]
    where = {
        "episodes": ending != Ending.NONE,
        "transitions": transition,
        "terminal_episodes": ending == Ending.TERMINAL,
        "unfinished_episodes": ending == Ending.RUNNING,
        "continued_episodes": accepted["continued"] & (ending != Ending.NONE),
        "episodes_without_transition": (accepted["ordinal"] == 0) & ~transition,
        "rows_without_propensity": acted & np.isnan(propensity),
        "rejected_rows": refused,
    }
    counts = {"rows": len(acted), "duplicate_rows": found.duplicates, "rejected_episodes": len(reasons)}
    tally = Tally({"counts": counts | {name: int(rows.sum()) for name, rows in where.items()}})
    tally.reward = float(accepted["reward"].sum())
    tally.counts["rejections"] = _by_name(reasons, found.reasons)
    tally.span("propensity", propensity[acted & ~np.isnan(propensity)])
    tally.span("order", accepted["sequence_number"])
    tally.span("ordinal", accepted["ordinal"])
    if layout.kind == "continuous":
        for index, values in enumerate(accepted["action"][acted].T):
            tally.span(f"{'heldout' if heldout else 'train'} action {index}", values)
    else:
        names = layout.actions or map(str, range(layout.choices))
        tally.counts["actions"] = _by_name(accepted["action"][acted], names)
    if "day" in accepted:
        tally.counts["days"] = dict(Counter(accepted["day"]))
        _tally_use(tally, accepted, layout)
    return tally


def _tally_use(tally: Tally, accepted: Columns, layout: Layout) -> None:
    """Days that are built together share a layout. This says how much of it a day needs."""
    stored = {"state": (accepted["state"], layout.state)}
    if layout.kind == "parametric":
        stored["candidates"] = accepted["candidates"].reshape(-1, len(layout.action_fields)), layout.action_fields
        tally.span("choices", accepted["allowed"].sum(1))
    elif "allowed" in accepted:
        listed = accepted["allowed"][~accepted["allows_all"]].any(0)
        tally.counts["offered"] = _by_name(np.flatnonzero(listed), layout.actions)
    for column, (values, fields) in stored.items():
        present = (~np.isnan(values)).sum(0)
        for index in np.flatnonzero(present):
            levels, codes = fields[index].levels, values[:, index]
            counts = _by_name(codes[codes >= 0].astype(int), levels) if levels else {}
            tally.counts[group_of(column, fields[index])] = counts


def _by_name(indices: Array, names: Iterable[str]) -> dict[str, int]:
    return {name: count for name, count in zip(names, np.bincount(indices).tolist(), strict=False) if count}
