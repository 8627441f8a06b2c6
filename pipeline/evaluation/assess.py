"""Merged pages to each policy's estimates, gain over the incumbent, guardrails and verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.evaluation.bootstrap import Resamples, percentile_interval
from pipeline.evaluation.bounds import Quantity
from pipeline.evaluation.estimators import Estimators
from pipeline.evaluation.headline import Headline, Method, shared_method
from pipeline.evaluation.page import Page, largest_segments
from pipeline.evaluation.verdict import Rules, check_guardrail, give_verdict
from pipeline.evaluation.weights import Weights, effective_sample_size
from pipeline.schema import Array

Report = dict[str, Any]
_LEAD_CONFIDENCE = 0.8


def assess(
    pages: Mapping[str, Page], outcomes: Sequence[str], rules: Rules, *, fitted: bool = False
) -> dict[str, Report]:
    resamples = Resamples(pages[rules.incumbent].user)
    weights = {name: Weights(page, resamples) for name, page in pages.items()}
    reports: dict[str, Report] = {name: {"metrics": {}, "guardrails": {}} for name in pages}
    for column, outcome in enumerate(outcomes):
        headlines = {name: Headline(Estimators(each, column)) for name, each in weights.items()}
        # It is a property of the logs, so what one policy reveals counts for all.
        markov = not any(headline.refutes_markov() for headline in headlines.values())
        incumbent = headlines[rules.incumbent]
        for name, headline in headlines.items():
            report, method = reports[name], headline.method(markov)
            value = headline.quantity(method)
            shared = shared_method(method, incumbent.method(markov))
            gain = headline.quantity(shared, less=incumbent)
            known, comparable = bool(headline.page.ratio.any()), bool(incumbent.page.ratio.any())
            scores = {
                "estimate": value.estimate(rules.confidence) if known else None,
                "estimator": method if known else None,
                "estimates": _intervals(headline.estimators.all(), rules),
                "per_decision": _intervals(headline.estimators.per_decision(), rules),
                "gain": gain.estimate(rules.confidence) if known and comparable else None,
                "markov": markov,
            }
            if outcome in rules.guardrails and scores["gain"]:
                report["guardrails"][outcome] = check_guardrail(
                    rules.guardrails[outcome], value, gain, rules.tail(name)
                )
            if column:
                report["metrics"][outcome] = scores
                continue
            report |= scores | _diagnostics(headline, value, rules)
            report["verdict"], report["reason"] = give_verdict(name, headline, incumbent, gain, rules, fitted=fitted)
            if rules.preferred and name in rules.candidates and name != rules.preferred:
                rival = headlines[rules.preferred]
                lead = headline.quantity(shared_method(method, rival.method(markov)), less=rival)
                report["lead"] = lead.estimate(_LEAD_CONFIDENCE) if known and rival.page.ratio.any() else None
            report["segments"] = (
                [] if headline is incumbent else _segments(headline.page, incumbent.page, shared, rules)
            )
    return reports


def unassessed(reason: str) -> Report:
    return {
        **dict.fromkeys(("estimate", "estimator", "gain", "effective_sample_size")),
        "estimates": dict.fromkeys(("direct", "ips", "snips", "dr", "wdr")),
        "guardrails": {},
        "metrics": {},
        "verdict": "cannot_tell",
        "reason": reason,
    }


def _intervals(estimates: Mapping[str, Array | None], rules: Rules) -> Report:
    return {name: None if r is None else percentile_interval(r, rules.confidence) for name, r in estimates.items()}


def _diagnostics(headline: Headline, value: Quantity, rules: Rules) -> Report:
    page, weights = headline.page, headline.weights
    report: Report = {
        "effective_sample_size": value.main.effective,
        "weights": {
            "episode_ess": effective_sample_size(weights.final),
            "decision_ess": effective_sample_size(page.ratio),
            "largest_share": float(weights.final.max()),
            "mean_ratio": float(page.ratio.mean()),
            "unsupported_share": headline.unsupported,
            "supported_steps": None if weights.supported.all() else int(weights.supported.sum()),
            "tail_share": headline.tail_share,
        },
    }
    if page.other_bandwidths is not None:
        others = (Estimators(Weights(replace(page, probability=p), weights.resamples)) for p in page.other_bandwidths.T)
        half, double = (each.snips if each.page.ratio.any() else None for each in others)
        report["other_bandwidths"] = _intervals({"half": half, "double": double}, rules)
    return report


def _segments(page: Page, incumbent: Page, method: Method, rules: Rules) -> list[Report]:
    def within(whole: Page, inside: Array, resamples: Resamples) -> Headline:
        part = whole[inside]
        assert part.segment_visit_ratio is not None
        part = replace(part, visit_ratio=part.segment_visit_ratio, history_visit_ratio=part.segment_visit_ratio)
        return Headline(Estimators(Weights(part, resamples)))

    segments = []
    for name, inside in () if page.segment is None else largest_segments(page.segment, page.first):
        resamples = Resamples(page.user[inside])
        own, rival = (within(each, inside, resamples) for each in (page, incumbent))
        known = resamples.users > 1 and own.page.ratio.any() and rival.page.ratio.any()
        gain = (
            own.quantity("mdr" if method == "mdr" else "wdr", less=rival).estimate(rules.confidence) if known else None
        )
        segments.append({"name": name, "episodes": own.weights.episodes, "gain": gain})
    return segments
