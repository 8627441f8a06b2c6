"""Acting on a verdict: registering the winner with its evidence, and moving an alias."""

from pipeline.stages.results import Result
from pipeline.tracking import Champion, Run, Tracker

_OF_THE_POLICY = ("estimate", "estimator", "gain", "effective_sample_size", "model_version")
_OF_THE_RUN = ("run_id", "unit", "propensities", "confidence", "attempt")


def promote(tracker: Tracker, result: Result, winner: str, child: Run, beaten: Champion | None) -> Result:
    """Returns what changes in the result."""
    policy = next(policy for policy in result["policies"] if policy["name"] == winner)
    evidence = {key: policy[key] for key in _OF_THE_POLICY} | {key: result[key] for key in _OF_THE_RUN}
    evidence["guardrails"] = {m: {c["kind"]: c for c in rail["checks"]} for m, rail in policy["guardrails"].items()}
    version = tracker.register(child, winner, beaten, evidence, result["reason"])
    if tracker.config.promote.approval == "auto":
        tracker.set_alias("champion", version)
        return {"promoted": True}
    tracker.set_alias("challenger", version)
    reason = f"{result['reason']} To make it champion, run: policyloop approve CONFIG --version {version}"
    return {"outcome": "awaiting_approval", "reason": reason, "challenger": {"version": version, "candidate": winner}}
