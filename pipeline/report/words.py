"""Numbers and labels, spelled the same way in the report and in the summary."""

import math
from collections.abc import Mapping
from typing import Any

VERDICTS = {"better": "better", "worse": "worse", "cannot_tell": "cannot tell"}
OUTCOMES = {
    "promoted": "Promoted",
    "awaiting_approval": "Awaiting approval",
    "no_gain": "Nothing promoted",
    "guardrail_failed": "Held back by a guardrail",
    "blocked": "Blocked",
    "unchanged": "Unchanged",
    None: "Evaluated",
}


def number(value: float | None, signed: bool = False, spread: float = 0.0) -> str:
    """Three significant digits, or more if it takes them to show `spread`."""
    if value is None:
        return "n/a"
    size = max(min(abs(value), 10 * spread) if spread > 1e-4 * abs(value) else abs(value), spread)
    if size and not 1e-6 < size < 1e9:
        return f"{value:{'+' * signed}.2e}"
    return f"{value:{'+' * signed},.{max(0, 2 - math.floor(math.log10(size))) if size else 0}f}"


def interval(estimate: Mapping[str, float] | None, signed: bool = False) -> str:
    if estimate is None:
        return "n/a"
    spread = estimate["high"] - estimate["low"]
    value, low, high = (number(estimate[key], signed, spread) for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def delivery(champion: Mapping[str, Any]) -> str:
    """What to make of a champion's realised return."""
    said = ["rolled back"] * champion["rolled_back"] + ["SHORTFALL"] * champion["shortfall"]
    if champion["realised"]:
        said.append(f"{champion['episodes']:,} episodes")
    if champion["unseen"] >= 0.01:
        said.append(f"{champion['unseen']:.0%} of the return is yet to be seen")
    return "; ".join(said)
