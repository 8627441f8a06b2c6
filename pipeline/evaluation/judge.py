"""The whole evaluation: workers gather pages, and the driver merges them and gives the verdicts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from pipeline.evaluation.bootstrap import Resamples, percentile_interval
from pipeline.evaluation.estimators import Estimators
from pipeline.evaluation.gather import Gathered, gather
from pipeline.evaluation.headline import Headline
from pipeline.evaluation.page import Page
from pipeline.evaluation.propensities import choose_propensities, fit_logging_policy
from pipeline.evaluation.sample import FOLDS, LOGGED, Sample
from pipeline.evaluation.verdict import Rules, check_guardrail, decide, give_verdict
from pipeline.evaluation.weights import Weights, effective_sample_size
from pipeline.schema import Array

Map = Callable[[Callable[[int], Any], Iterable[int]], Iterable[Any]]
_MAX_SEGMENTS = 12


def judge(
    load: Callable[[], Sample | None],
    names: Sequence[str],
    outcomes: Sequence[str],
    rules: Rules,
    spread: Map = map,
) -> dict[str, Any]:
    """`load` gives the policies `names`. It runs where `spread` sends each fold, so rows never reach the driver."""
    fits = list(spread(partial(_on_fold, fit_logging_policy, load), range(FOLDS)))
    if fits[0] is None:
        reason = "Fewer than two episodes (or whole windows) are held out, so there is nothing to judge by. Log more episodes."
        reports = {name: _unknown(reason) for name in (*names, LOGGED)}
        return {"policies": reports, "heldout": None, **decide(reports, rules)}
    propensities = choose_propensities(fits)
    folds = list(
        spread(partial(_on_fold, partial(gather, propensity=propensities.values), load), range(FOLDS))
    )
    merged = {name: _merge([fold.pop(name) for fold in folds]) for name in (*names, LOGGED)}
    reports = assess(
        {name: each.page for name, each in merged.items()},
        outcomes,
        rules,
        fitted=propensities.source == "fitted",
    )
    page = merged[LOGGED].page
    for name, (_, converged, totals) in merged.items():
        reports[name] |= {
            "converged": converged,
            "action_mix": None if totals is None else (totals / len(page)).tolist(),
        }
        if not converged:
            reports[name]["reason"] += " Its fitted Q had not converged."
    heldout = {
        "transitions": len(page),
        "episodes": int(page.first.sum()),
        "users": len(np.unique(page.user)),
        "truncated_share": float((page.discount[page.last] > 0).mean()),
        "propensities": propensities.source,
        "propensity_note": propensities.note,
    }
    return {"policies": reports, "heldout": heldout, **decide(reports, rules)}


def _on_fold(work: Callable[[Sample, int], Any], load: Callable[[], Sample | None], fold: int) -> Any:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Sums then round alike, wherever this runs.
    try:
        sample = load()
        return work(sample, fold) if sample and sample.fold_of_transitions().any() else None
    finally:
        torch.set_num_threads(threads)


def _merge(folds: list[Gathered]) -> Gathered:
    page = Page.append([fold.page for fold in folds]).sort().compute_values().validate()
    totals = [fold.action_totals for fold in folds if fold.action_totals is not None]
    return Gathered(page, all(fold.converged for fold in folds), np.sum(totals, 0) if totals else None)


def assess(
    pages: Mapping[str, Page], outcomes: Sequence[str], rules: Rules, *, fitted: bool = False
) -> dict[str, Any]:
    """Each policy's estimates, gain over the incumbent, guardrails and verdict."""
    resamples = Resamples(pages[rules.incumbent].user)

    def headlines(name: str) -> list[Headline]:
        weights = Weights(pages[name], resamples)
        return [Headline(Estimators(weights, column)) for column in range(len(outcomes))]

    incumbent, reports = headlines(rules.incumbent), {}
    for name, page in pages.items():
        own = incumbent if name == rules.incumbent else headlines(name)
        scores = {
            o: _scores(h, rival, rules.confidence)
            for o, h, rival in zip(outcomes, own, incumbent, strict=True)
        }
        reward, report = own[0], scores.pop(outcomes[0])
        if report["gain"] is None:
            who = "It" if report["estimate"] is None else "The champion"
            report = (
                _unknown(
                    f"{who} shares no action with the held-out logs, so they say nothing of it. Log with more exploration."
                )
                | report
            )
        else:
            report["verdict"], report["reason"] = give_verdict(
                name, reward, reward.gain(incumbent[0]), rules, fitted=fitted
            )
            report["guardrails"] = {
                metric: check_guardrail(
                    rules.guardrails[metric], each.value(), each.gain(rival), rules.tail(name)
                )
                for metric, each, rival in zip(outcomes, own, incumbent, strict=True)
                if metric in rules.guardrails
            }
            report["segments"] = _segments(page, pages[rules.incumbent], rules.confidence)
        reports[name] = report | {"metrics": scores, **_diagnostics(reward, rules.confidence)}
    return reports


def _scores(headline: Headline, incumbent: Headline, confidence: float) -> dict[str, Any]:
    def intervals(estimates: Mapping[str, Array | None]) -> dict[str, Any]:
        return {
            name: None if r is None else percentile_interval(r, confidence) for name, r in estimates.items()
        }

    known, comparable = headline.page.ratio.any(), incumbent.page.ratio.any()
    return {
        "estimate": headline.value().estimate(confidence) if known else None,
        "estimator": headline.method if known else None,
        "estimates": intervals(headline.estimators.all()),
        "per_decision": intervals(headline.estimators.per_decision()),
        "gain": headline.gain(incumbent).estimate(confidence) if known and comparable else None,
    }


def _diagnostics(headline: Headline, confidence: float) -> dict[str, Any]:
    page, weights = headline.page, headline.weights
    report: dict[str, Any] = {
        "effective_sample_size": float(headline.value().main.effective),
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
        variants = zip(("half", "double"), page.other_bandwidths.T, strict=True)
        others = {
            label: Estimators(Weights(replace(page, probability=p), weights.resamples))
            for label, p in variants
        }
        report["other_bandwidths"] = {
            label: percentile_interval(e.snips, confidence) if e.weights.supported[0] else None
            for label, e in others.items()
        }
    return report


def _segments(page: Page, incumbent: Page, confidence: float) -> list[dict[str, Any]]:
    """By each episode's first row. WDR is used, since visit ratios are fitted to all the episodes together."""
    if page.segment is None or page is incumbent:
        return []
    labels, code, sizes = np.unique(page.segment[page.first], return_inverse=True, return_counts=True)
    segments = []
    for index in np.argsort(-sizes, kind="stable")[:_MAX_SEGMENTS]:
        inside = (code == index)[np.cumsum(page.first) - 1]
        resamples = Resamples(page.user[inside])
        own, rival = (Headline(Estimators(Weights(each[inside], resamples))) for each in (page, incumbent))
        known = resamples.users > 1 and own.page.ratio.any() and rival.page.ratio.any()
        gain = own.gain(rival, "wdr").estimate(confidence) if known else None
        segments.append({"name": str(labels[index]), "episodes": int(sizes[index]), "gain": gain})
    return segments


def _unknown(reason: str) -> dict[str, Any]:
    empty = dict.fromkeys(("estimate", "estimator", "gain", "effective_sample_size"))
    estimates = dict.fromkeys(("direct", "ips", "snips", "dr", "wdr"))
    return {
        **empty,
        "estimates": estimates,
        "guardrails": {},
        "metrics": {},
        "verdict": "cannot_tell",
        "reason": reason,
    }
