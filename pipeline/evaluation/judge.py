"""The whole evaluation: workers gather pages, and the driver merges them and gives the verdicts."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pipeline.evaluation.assess import assess, unassessed
from pipeline.evaluation.gather import Gathered, gather
from pipeline.evaluation.page import Page
from pipeline.evaluation.propensities import choose_propensities, fit_logging_policy, fitted_propensities
from pipeline.evaluation.sample import FOLDS, LOGGED, Sample
from pipeline.evaluation.verdict import Rules, decide

Map = Callable[[Callable[[int], Any], Iterable[int]], Iterable[Any]]
Load = Callable[[], Sample | None]


def judge(
    load: Load, names: Sequence[str], outcomes: Sequence[str], rules: Rules, spread: Map = map, bare: Load | None = None
) -> dict[str, Any]:
    """`load` gives the policies `names`. It runs where `spread` sends each fold, so rows never reach the driver.

    `bare` gives the same rows sooner, without the policies.
    """
    fits = list(spread(partial(_on_fold, fit_logging_policy, bare or load), range(FOLDS)))
    if fits[0] is None:
        reason = (
            "Fewer than two episodes (or whole windows) are held out, so "
            "there is nothing to judge by. Log more episodes."
        )
        reports = {name: unassessed(reason) for name in (*names, LOGGED)}
        return {"policies": reports, "heldout": None, **decide(reports, rules)}
    propensities = choose_propensities(fits)
    if propensities.source == "fitted" and any(fit.rough for fit in fits):
        fits = list(spread(partial(_on_fold, partial(fit_logging_policy, well=True), bare or load), range(FOLDS)))
        propensities = propensities._replace(values=fitted_propensities(fits))
    folds = list(spread(partial(_on_fold, partial(gather, propensity=propensities.values), load), range(FOLDS)))
    merged = {name: _merge([fold.pop(name) for fold in folds]) for name in (*names, LOGGED)}
    reports = assess(
        {name: each.page for name, each in merged.items()}, outcomes, rules, fitted=propensities.source == "fitted"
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


def _on_fold(work: Callable[[Sample, int], Any], load: Load, fold: int) -> Any:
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
