"""One self-contained page, with no scripts. Jinja escapes every name that came from the user."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.config import Config
from pipeline.report import words
from pipeline.schema import Manifest
from pipeline.storage import Location, atomically

ESTIMATORS = {
    "wdr": "Weighted doubly robust",
    "mdr": "Marginalised doubly robust",
    "history_mdr": "Marginalised, with history",
    "dr": "Doubly robust",
    "magic": "MAGIC",
    "snips": "Self-normalised IPS",
    "ips": "IPS",
    "trajectory_snips": "Whole-episode SNIPS",
    "trajectory_ips": "Whole-episode IPS",
    "direct": "Direct (fitted Q)",
}
_ACTIONS_SHOWN = 12
Curves = Sequence[tuple[int, Mapping[str, float]]]


class Axis:
    """Places values between 0 and 100 across a plot that holds all of `estimates`."""

    def __init__(self, estimates: Iterable[Mapping[str, float] | None], *also: float, margin: float = 0.08) -> None:
        ends = [e[key] for e in estimates if e for key in ("low", "high")] + list(also) or [0.0]
        room = (max(ends) - min(ends)) or 1.0
        self.low, self.high = min(ends) - margin * room, max(ends) + margin * room

    def __call__(self, value: float) -> str:
        return f"{np.clip(100 * (value - self.low) / (self.high - self.low), 0, 100):.1f}"

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high


def write_report(
    path: Location, config: Config, manifest: Manifest, result: Mapping[str, Any], curves: Mapping[str, Curves]
) -> None:
    templates = Environment(
        loader=PackageLoader("pipeline.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    layout = manifest.layout
    page = templates.get_template("report.html").render(
        config=config,
        result=result,
        everyone=[result["incumbent"], *result["policies"]],
        words=words,
        Axis=Axis,
        estimators=ESTIMATORS,
        one_step=not config.logs.episode,
        mix=_action_mix(manifest, result),
        charts=[chart for name, points in curves.items() for chart in _charts(name, points)],
        feature_types=Counter(
            "category" if layout.state[f.source].levels is not None else f.type for f in layout.state_features
        ).most_common(),
        with_gaps=[layout.state[feature.source].name for feature in layout.state_features if feature.presence],
    )
    with atomically(path) as draft:
        draft.write_text(page, "utf-8")


def _action_mix(manifest: Manifest, result: Mapping[str, Any]) -> dict[str, Any] | None:
    layout = manifest.layout
    mixes = {
        p["name"]: np.array(p["action_mix"]) for p in (result["incumbent"], *result["policies"]) if p.get("action_mix")
    }
    if len(mixes) < 2:
        return None
    if layout.kind == "continuous":
        low, high = np.array(layout.low), np.array(layout.high)
        labels = [field.name for field in layout.action_fields]
        cells = {
            name: [((x + 1) / 2, words.number(y)) for x, y in zip(mix, low + (mix + 1) / 2 * (high - low), strict=True)]
            for name, mix in mixes.items()
        }
    else:
        labels = list(layout.actions) or [f"candidate {index}" for index in range(layout.choices)]
        labels = [*labels, "(not in the logs)"][: max(map(len, mixes.values()))]
        cells = {name: [(share, f"{share:.1%}") for share in mix] for name, mix in mixes.items()}
    shown = sorted(np.argsort(-np.ptp([*mixes.values()], axis=0), kind="stable")[:_ACTIONS_SHOWN])
    rows = [(labels[index], [column[index] for column in cells.values()]) for index in shown]
    return {
        "policies": list(mixes),
        "rows": rows,
        "hidden": len(labels) - len(shown),
        "continuous": layout.kind == "continuous",
    }


def _charts(name: str, points: Curves) -> Iterable[dict[str, Any]]:
    points = points[:: 1 + len(points) // 200]
    for key in (key for key in points[-1][1] if re.fullmatch("loss/[^/]+", key)):
        series = {
            kind: [(step, p[k]) for step, p in points if k in p]
            for kind, k in (("training", key), ("heldout", f"heldout_{key}"))
        }
        values = [value for line in series.values() for _, value in line]
        across, up = Axis([], 0, points[-1][0], margin=0), Axis([], *values)
        yield {
            "title": f"{name}: {key.removeprefix('loss/')} loss",
            "lines": {
                kind: " ".join(f"{across(s)},{100 - float(up(v)):.1f}" for s, v in line)
                for kind, line in series.items()
            },
            "range": [words.number(value, spread=max(values) - min(values)) for value in (min(values), max(values))],
            "steps": points[-1][0],
        }
