"""How each champion has done, as the registry has it."""

import math
from collections.abc import Mapping
from typing import Any

from pipeline.tracking.registry import Registry, Version

_FEWEST_EPISODES = 30


def note_realised(registry: Registry, realised: Mapping[str, Any], terms: Mapping[str, str], backfill: bool) -> None:
    """Where it was measured on the same terms as the estimate. The champion's latest stays; another's fullest."""
    champion = None if backfill else registry.champion()
    for version in registry.champions():
        found, before = realised.get(str(version.number)), int(version.tags.get("realised/episodes", 0))
        alike = all(version.tags.get(name, value) == value for name, value in terms.items())
        if found and alike and (version == champion or found["episodes"] >= before):
            registry.tag(version, {"realised": found})


def delivered(registry: Registry) -> list[dict[str, Any]]:
    return [_standing(version) for version in registry.champions()]


def _standing(version: Version) -> dict[str, Any]:
    estimate, realised, tags = version.estimate("estimate"), version.estimate("realised"), version.tags
    episodes, unseen = int(tags.get("realised/episodes", 0)), float(tags.get("realised/unseen", 0))
    shortfall = False
    if estimate and realised and episodes >= _FEWEST_EPISODES:
        # What lies beyond the longest logged episode is credited at the estimate.
        gap = estimate["value"] - realised["value"] - unseen * estimate["value"]
        shortfall = gap > math.hypot(estimate["value"] - estimate["low"], realised["high"] - realised["value"])
    return {
        "version": version.number,
        **{name: tags.get(name) for name in ("candidate", "date", "unit")},
        "estimate": estimate,
        "realised": realised,
        "episodes": episodes,
        "unseen": unseen,
        "shortfall": shortfall,
        "rolled_back": version.rolled_back,
    }
