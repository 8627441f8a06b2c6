"""Acting on a verdict: registering the winner with its evidence, and moving an alias."""

import datetime
from typing import TYPE_CHECKING, Any

from pipeline.config import Config
from pipeline.errors import PipelineError
from pipeline.tracking.registry import Registry, Version, label

if TYPE_CHECKING:
    from pipeline.export.model import Model

Result = dict[str, Any]
_OF_THE_POLICY = ("estimate", "estimator", "gain", "effective_sample_size", "model_version")
_OF_THE_RUN = ("run_id", "unit", "propensities", "confidence", "attempt")


def is_backfill(config: Config, champion: Version | None) -> bool:
    return bool(config.date and champion and str(config.date) < champion.tags.get("date", ""))


def last_day(config: Config, days: dict[str, int]) -> str | None:
    """Of the logs that a run learns from. A stray time in the future must not make every later night a backfill."""
    today = str(datetime.datetime.now(datetime.UTC).date())
    return max((day for day in days if day <= today), default=None) if not config.date else str(config.date)


def objection(config: Config, registry: Registry, winner: "Model", champion: Version | None) -> str | None:
    """Why a proved winner must not be promoted."""
    if champion and is_backfill(config, champion):
        return f"this is a backfill, and the champion has learned from logs up to {champion.tags['date']}"
    for version in registry.versions():
        same = (
            version.tags.get("digest") == winner.digest
            or version.tags.get("model_version") == winner.description["version"]
        )
        if same and version.rolled_back:
            return f"it is the model of version {version.number}, which was rolled back"
    return None


def promote(
    config: Config, registry: Registry, result: Result, policy: Result, beaten: Version | None, **tags: object
) -> Result:
    """Returns what changes in the result. It is safe to repeat."""
    evidence = {key: policy[key] for key in _OF_THE_POLICY} | {key: result[key] for key in _OF_THE_RUN}
    evidence["guardrails"] = {m: {c["kind"]: c for c in rail["checks"]} for m, rail in policy["guardrails"].items()}
    evidence |= {"candidate": policy["name"], "gamma": config.gamma, **tags}
    champion = registry.champion()
    if champion and champion.run_id == policy["run_id"]:
        return {"promoted": True}
    if label(champion) != label(beaten):
        raise PipelineError("the champion changed during this run. Run again to challenge the new one.")
    version = registry.register(policy["run_id"], beaten, evidence, result["reason"])
    if config.promote.approval == "auto":
        registry.set_alias("champion", version)
        return {"promoted": True}
    registry.set_alias("challenger", version)
    return {
        "outcome": "awaiting_approval",
        "reason": f"{result['reason']} To make it champion, run: policyloop approve CONFIG --version {version.number}",
        "challenger": {"version": version.number, "candidate": policy["name"]},
    }
