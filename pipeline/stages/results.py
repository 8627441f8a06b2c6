"""The result that `run --json` prints. docs/commands.md explains each key."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pipeline.config import Config
from pipeline.data.reader import Dataset
from pipeline.evaluation.sample import LOGGED
from pipeline.export.model import Model
from pipeline.secrets import redacted, without_credentials
from pipeline.stages.plan import Job
from pipeline.storage import read_json

Result = dict[str, Any]


def describe_training(job: Job, run_id: str) -> Result:
    progress = read_json(job.progress)
    return {
        "name": job.name,
        "algorithm": job.algorithm,
        "model": str(job.model),
        "model_version": Model(job.policy).description["version"],
        "run_id": run_id,
        "settings": json.loads(json.dumps(asdict(job.settings))),
        "started_from": progress.get("started_from"),
        "steps": progress["step"],
        "updates_per_second": progress["step"] / progress["seconds"],
        "resumed_from_step": progress.get("resumed_from_step", 0),
    }


def caveats(dataset: Dataset, jobs: list[Job], earlier: Mapping[str, Model]) -> list[str]:
    manifest, notes = dataset.manifest, []
    if manifest.counts["terminal_episodes"] < manifest.counts["episodes"]:
        names = (job.name for job in jobs if job.settings.stops_at_truncation)
        notes = [f"{name} learned a truncated episode's return up to its last row only." for name in names]
    for name, model in earlier.items():
        if absent := model.absent_features(manifest.layout):
            notes.append(f"{name} was judged without features that the dataset lacks: {', '.join(absent[:10])}.")
    return notes


def describe_evaluation(config: Config, dataset: Dataset, candidates: list[Result], evaluation: Result) -> Result:
    judged, heldout, rules = evaluation["policies"], evaluation["heldout"] or {}, evaluation["rules"]
    untrained = dict.fromkeys(("algorithm", "updates_per_second", "resumed_from_step"))
    others = [
        {"name": policy.name, "model": given.get("model"), "settings": given, **untrained}
        for policy in config.evaluate.policies
        for given in [redacted(policy.model_dump(exclude_none=True), without_credentials)]
    ]
    horizon, notes = config.evaluate.horizon, list(evaluation["notes"])
    if heldout.get("propensity_note"):
        notes.append(f"{heldout['propensity_note']} Every weighted estimate rests on a fitted logging policy instead.")
    if heldout.get("truncated_share"):
        notes.append(
            f"{heldout['truncated_share']:.0%} of held-out episodes were cut "
            "off, so what follows them rests on a model."
        )
    if not judged[LOGGED].get("markov", True):
        notes.append(
            "Earlier actions affect later rewards in ways that the state does not show, so a less precise "
            "estimator is used. Adding what carries that effect to logs.state would help learning too."
        )
    if left_out := dataset.manifest.left_out:
        notes.append(f"{len(left_out)} features have too few values and were left out.")
    details = {
        key: value
        for key, value in judged[rules["incumbent"]].items()
        if key not in ("gain", "verdict", "reason", "guardrails")
    }
    return {
        "unit": f"return per window of {horizon}{' steps' * isinstance(horizon, int)}"
        if horizon
        else "return per episode",
        "confidence": rules["confidence"],
        "attempt": rules["attempt"],
        "heldout": {key: heldout.get(key, 0) for key in ("transitions", "episodes", "users", "truncated_share")},
        "propensities": heldout.get("propensities"),
        "notes": notes,
        "logged": judged[LOGGED]["estimate"],
        "incumbent": {"name": rules["incumbent"], **details},
        "policies": [policy | judged[policy["name"]] for policy in (*candidates, *others)],
        "promoted": False,
        **{key: evaluation[key] for key in ("chosen", "outcome", "reason")},
    }
