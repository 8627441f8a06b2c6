"""From bounds to words: verdicts, guardrails, and the gate that picks what to promote."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from scipy import stats

from pipeline.evaluation.bounds import MIN_EFFECTIVE, Quantity
from pipeline.evaluation.headline import Headline
from pipeline.evaluation.sample import LOGGED

Verdict = Literal["better", "worse", "cannot_tell"]


@dataclass(frozen=True, kw_only=True)
class Rules:
    candidates: Sequence[str] = ()  # The policies that may be promoted.
    preferred: str | None = None  # The candidate that ranks first, unless another clearly leads it.
    incumbent: str = LOGGED
    confidence: float = 0.95
    attempt: int = 1  # Counts the runs that have challenged this incumbent, this one included.
    guardrails: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    allow_fitted: bool = False

    def tail(self, name: str) -> float:
        """The chance that a bound may be wrong.

        The candidates of attempt k share `1/sqrt(k) - 1/sqrt(k + 1)` of `1 - confidence`. Those shares sum
        to 1, so that is the chance of ever replacing this incumbent with something no better.
        """
        if name not in self.candidates:
            return (1 - self.confidence) / 2
        return float((1 - self.confidence) * (self.attempt**-0.5 - (self.attempt + 1) ** -0.5) / len(self.candidates))

    @property
    def rival(self) -> str:
        return "the logging policy" if self.incumbent == LOGGED else "the champion"


def give_verdict(
    name: str, policy: Headline, incumbent: Headline, gain: Quantity, rules: Rules, *, fitted: bool
) -> tuple[Verdict, str]:
    users, effective = policy.estimators.resamples.users, gain.main.effective
    for who, each in (("It", policy), ("The champion", incumbent)):
        if not each.page.ratio.any():
            return "cannot_tell", f"{who} shares no action with the held-out logs. Log with more exploration."
    if users < MIN_EFFECTIVE:
        return (
            "cannot_tell",
            f"Only {users} episodes or users are held out, and a verdict needs at least {MIN_EFFECTIVE}.",
        )
    if effective < MIN_EFFECTIVE:
        return "cannot_tell", (
            f"The comparison with {rules.rival} rests on the equivalent of {effective:.0f} episodes, because the "
            "logs seldom act as these policies would. Log with more exploration, or stay closer to the logging policy."
        )
    shown = gain.estimate(rules.confidence)
    size = f"{shown['value']:+.3g} ({rules.confidence:.0%} interval {shown['low']:+.3g} to {shown['high']:+.3g})"
    label = " This rests on fitted propensities." if fitted else ""
    proved = gain.bounds(rules.tail(name))[0] > 0
    if shown["high"] < 0:
        return "worse", f"It earns less than {rules.rival}: {size}.{label}"
    if proved and fitted and not rules.allow_fitted:
        return "cannot_tell", (
            f"It appears to beat {rules.rival}, by {size}, but that rests on fitted propensities, which hidden causes "
            "of the logged actions would fool. Log true propensities, or set promote.allow_fitted_propensities."
        )
    if proved:
        return "better", f"It earns more than {rules.rival}: {size}.{label}"
    finding = f"Its gain over {rules.rival} is {size}"
    if shown["low"] > 0:
        finding += (
            f", too uncertain once the number of candidates ({len(rules.candidates)}) "
            f"and of attempts ({rules.attempt}) is allowed for"
        )
    return "cannot_tell", f"{finding}. {_advice(policy, gain, rules.tail(name))}{label}"


def _advice(policy: Headline, gain: Quantity, tail: float) -> str:
    if not gain.main.leverage.any():
        return "It acts exactly as the incumbent does."
    margin = abs(gain.value) - gain.main.slack[int(gain.value < 0)]
    if gain.main.slack.any() and margin <= 0:
        whose = f"About {policy.unsupported:.0%} of its" if policy.unsupported else "Some of the champion's"
        return (
            f"{whose} decisions are ones that the logs never make, so more "
            "exploration would help, and more episodes would not."
        )
    if gain.doubts:
        return (
            "Two estimators disagree, which suggests that the state lacks something "
            "that matters later. Add it, or log more episodes."
        )
    # For an 80% chance of a verdict, if the true gain is the estimated one.
    half_width = (gain.bounds(tail)[1] - gain.bounds(tail)[0] - gain.main.slack.sum()) / 2
    growth = (half_width * (1 + stats.norm.ppf(0.8) / stats.norm.isf(tail)) / max(margin, 1e-12)) ** 2
    if growth > 1000:
        return "That is too near 0 for even 1,000 times as many episodes to settle."
    more = policy.weights.episodes * max(growth - 1, 0.1)
    rounded = round(more, 1 - math.floor(math.log10(more)))
    return (
        f"About {rounded:,.0f} more held-out episodes ({max(growth, 1.1):,.1f} "
        "times the logs) would probably settle it."
    )


def check_guardrail(limits: Mapping[str, float], level: Quantity, change: Quantity, tail: float) -> dict[str, Any]:
    """A limit is passed if the confidence bound keeps to it, and broken if even the estimate does not."""
    checks = []
    for kind, limit in limits.items():
        quantity = change if kind in ("max_increase", "max_decrease") else level
        sign = 1 if kind in ("max", "max_increase") else -1
        edge = -limit if kind == "max_decrease" else limit
        bound = quantity.bounds(tail)[sign > 0]
        passed = sign * bound <= sign * edge and quantity.main.effective >= MIN_EFFECTIVE
        status = "passed" if passed else "broken" if sign * quantity.value > sign * edge else "unproven"
        checks.append({"kind": kind, "limit": limit, "value": quantity.value, "bound": bound, "status": status})
    return {"passed": all(check["status"] == "passed" for check in checks), "checks": checks}


def decide(policies: Mapping[str, Mapping[str, Any]], rules: Rules) -> dict[str, Any]:
    """`chosen` is the best bet. `winner`, if there is one, has also been proved better and safe."""

    def promise(name: str) -> float:
        """The gain, less a part of its uncertainty: of two that look alike, prefer the better known."""
        gain = policies[name]["gain"]
        return float(0.75 * gain["value"] + 0.25 * gain["low"]) if gain else -math.inf

    def failures(name: str) -> dict[str, str]:
        rails = policies[name]["guardrails"].items()
        return {
            f"{m} {c['kind']} {c['limit']:g}": c["status"]
            for m, rail in rails
            for c in rail["checks"]
            if c["status"] != "passed"
        }

    def tier(name: str) -> int:
        """Estimates are noisy, so picking the highest would often lose more than the prior preference does."""
        lead = policies[name].get("lead")
        return 2 if lead and lead["low"] > 0 else int(name == rules.preferred)

    ranked = sorted(rules.candidates, key=lambda name: (tier(name), promise(name)), reverse=True)
    hopeful = [n for n in ranked if policies[n]["verdict"] != "worse" and "broken" not in failures(n).values()]
    better = [name for name in ranked if policies[name]["verdict"] == "better"]
    winner = next((name for name in better if not failures(name)), None)
    if winner:
        outcome, reason = "promoted", f"{winner} is provably better. {policies[winner]['reason']}"
    elif better:
        failed = ", ".join(f"{limit} ({status})" for limit, status in failures(better[0]).items())
        outcome, reason = (
            "guardrail_failed",
            f"{better[0]} beats {rules.rival}, but does not pass every guardrail: {failed}.",
        )
    elif ranked:
        best = (hopeful or ranked)[0]
        outcome, reason = (
            "no_gain",
            f"No candidate is provably better than {rules.rival}. {best}: {policies[best]['reason']}",
        )
    else:
        outcome, reason = "no_gain", "No candidate was trained, so there is nothing to promote."
    return {"chosen": hopeful[0] if hopeful else None, "winner": winner, "outcome": outcome, "reason": reason}
