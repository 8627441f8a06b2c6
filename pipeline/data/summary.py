"""What a dataset holds: the result's `dataset` part, and the same in words."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.data.fields import NUMBERS_AS_CATEGORIES, mostly_numbers
from pipeline.data.reader import Dataset

_SHOWN = 6


def describe(dataset: Dataset) -> dict[str, Any]:
    manifest, layout = dataset.manifest, dataset.manifest.layout
    described = ((layout.state, layout.state_features), (layout.action_fields, layout.action_features))
    types = Counter(
        "category" if fields[f.source].levels else f.type for fields, features in described for f in features
    )
    bounds = zip(layout.action_fields, layout.low, layout.high, strict=False)
    return {
        "urls": dataset.urls,
        **manifest.counts,
        "action_kind": layout.kind,
        "choices": layout.choices,
        "actions": dict(Counter(manifest.actions_taken).most_common(100)),
        "action_bounds": {field.name: [low, high] for field, low, high in bounds},
        "propensity_range": list(manifest.propensity_range) if manifest.propensity_range else None,
        "reward_sum": manifest.reward_sum,
        "features": dict(types.most_common()) | ({"picture": len(layout.pictures)} if layout.pictures else {}),
        "features_left_out": list(manifest.left_out),
        "numbers_as_categories": [field.name for field in layout.state if mostly_numbers(field.levels or ())],
        "days": [min(manifest.days), max(manifest.days)] if manifest.days else None,
        "rejections": manifest.rejections,
        "rejected": str(dataset.rejected) if manifest.rejections else None,
    }


def in_words(data: Mapping[str, Any]) -> str:
    """From `describe`."""
    cut = data["episodes"] - data["terminal_episodes"] - data["unfinished_episodes"]
    endings = {"terminal": data["terminal_episodes"], "truncated": cut, "still running": data["unfinished_episodes"]}
    endings["began before the window"] = data["continued_episodes"]
    aside = {"duplicate": data["duplicate_rows"], "rejected": data["rejected_rows"]}
    aside |= {"filtered": data["filtered_rows"] - data["pending_rows"], "waiting for outcomes": data["pending_rows"]}
    if data["action_kind"] == "continuous":
        actions = _some(f"{name} in [{low:g}, {high:g}]" for name, (low, high) in data["action_bounds"].items())
    elif data["action_kind"] == "parametric":
        actions = f"up to {data['choices']:,} candidates a row"
    else:
        actions = f"{data['choices']:,}: " + _some(f"{name!r} {count:,}" for name, count in data["actions"].items())
    propensities = "{:.3g} to {:.3g}".format(*data["propensity_range"]) if data["propensity_range"] else "none"
    if data["propensity_range"] and data["rows_without_propensity"]:
        propensities += f", and missing in {data['rows_without_propensity']:,} rows"
    days = ", from {} to {}".format(*data["days"]) if data["days"] else ""
    too_rare = f"; too rare to use: {_some(data['features_left_out'])}" if data["features_left_out"] else ""
    lines = {
        "rows": f"{data['rows']:,}, with {data['transitions']:,} transitions{days}",
        "episodes": f"{data['episodes']:,}, of length up to {data['longest_episode']:,}: {_counted(endings)}",
        "actions": f"{data['action_kind']}, {actions}",
        "rewards": f"{data['reward_sum']:,.7g} in all",
        "propensities": propensities,
        "features": _counted(data["features"]) + too_rare,
        "set aside": _counted(aside)
        + "".join(f"\n{'':16}{why}: {n:,} of the episodes" for why, n in data["rejections"].items()),
    }
    if data["numbers_as_categories"]:
        lines["check"] = f"{_some(data['numbers_as_categories'])}: {NUMBERS_AS_CATEGORIES}"
    return "\n".join(f"  {label:14}{text}" for label, text in lines.items())


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def _some(texts: Iterable[str]) -> str:
    every = list(texts)
    return ", ".join(every[:_SHOWN]) + ", ..." * (len(every) > _SHOWN)
