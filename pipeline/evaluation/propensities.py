"""Fitting the logging policy, and using the fit to test the logged propensities."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import stats

from pipeline.algorithms.base import Settings
from pipeline.algorithms.bc import BC
from pipeline.core.policies import log_probability
from pipeline.evaluation.fitting import MAX_STEPS, fit_by_validation
from pipeline.evaluation.sample import Sample
from pipeline.schema import Array
from pipeline.training.learner import build

_FLOOR = 1e-4  # Of a fitted propensity.
_MOST_ABSENT = 0.001
_ROUGH_STEPS = 1000
_CHANCE = 1e-4  # That honest propensities fail a test.


class Fit(NamedTuple):
    """One fold's transitions, under the logging policy fitted on the other folds."""

    position: Array  # [n] among the sample's transitions
    logged: Array  # [n] propensity; NaN where it was not logged
    fitted: Array  # [n]
    action: Array  # [n] index; 0 for continuous actions
    expected: Array  # [A] the fit's total probability of each action
    has_choice: bool
    rough: bool  # Good enough to test the logged propensities, but not to replace them.


class Propensities(NamedTuple):
    values: Array  # One per transition.
    source: Literal["logged", "fitted"]
    note: str | None = None  # Why the logged ones are not used.


def fit_logging_policy(sample: Sample, fold: int, *, well: bool = False) -> Fit:
    pool, folds = sample.pool(), sample.fold_of_transitions()
    model = build(BC, Settings(hidden=(128, 128), learning_rate=3e-3), pool.problem, sample.seed)
    logged = sample.rows.propensity[sample.rows.acted]
    rough = bool(not well and np.isnan(logged).mean() <= _MOST_ABSENT and (logged < 1).any())
    fit_by_validation(model, sample, pool, np.flatnonzero(folds != fold), _ROUGH_STEPS if rough else MAX_STEPS)
    position = np.flatnonzero(folds == fold)
    row = np.flatnonzero(sample.rows.starts_transition)[position]
    continuous = sample.layout.kind == "continuous"
    fitted, expected = [], torch.zeros(max(1, sample.layout.choices), dtype=torch.float64)
    with torch.no_grad():
        for block, seen in pool.blocks(row):
            policy = model.policy(seen)
            fitted.append(log_probability(policy, pool.action[block]).exp())
            expected += len(block) if continuous else policy.sum(0)
    return Fit(
        position,
        sample.logged_propensity()[row],
        torch.cat(fitted).double().numpy() * sample.layout.within_bounds(sample.rows.action[row]),
        np.zeros(len(row), int) if continuous else sample.rows.action[row],
        expected.numpy(),
        has_choice=not continuous and bool((sample.rows.allowed[row].sum(1) > 1).any()),
        rough=rough,
    )


def _in_order(fits: Sequence[Fit], field: str) -> Array:
    order = np.argsort(np.concatenate([fit.position for fit in fits]), kind="stable")
    return np.asarray(np.concatenate([getattr(fit, field) for fit in fits])[order])


def fitted_propensities(fits: Sequence[Fit]) -> Array:
    return np.asarray(np.maximum(_in_order(fits, "fitted"), _FLOOR))


def choose_propensities(fits: Sequence[Fit]) -> Propensities:
    """The logged ones, unless they are absent or cannot be right."""
    logged, fitted, action = (_in_order(fits, field) for field in ("logged", "fitted", "action"))
    absent = np.isnan(logged)
    if absent.all():
        note: str | None = "The logs have no propensities."
    elif absent.mean() > _MOST_ABSENT:
        note = f"{absent.mean():.1%} of decisions have no propensity."
    elif (logged[~absent] == 1).all() and any(fit.has_choice for fit in fits):
        note = "Every propensity is 1: they are placeholders, or the logging policy never explores."
    else:
        ratio = np.where(absent, 1.0, fitted / logged)
        note = _contradiction(ratio, action, np.sum([fit.expected for fit in fits], 0))
    fitted = fitted_propensities(fits)
    return Propensities(fitted, "fitted", note) if note else Propensities(np.where(absent, fitted, logged), "logged")


def _contradiction(ratio: Array, action: Array, expected: Array) -> str | None:
    """With true propensities, importance weights recover any policy's expected count of each action.

    The policy tried is the fit. A surplus is impossible beyond chance, however poor the fit. A shortfall
    can also come from the fit's mass on actions that are never taken, so only a large one counts.
    """
    counted = np.append(np.bincount(action, ratio, len(expected)), ratio.sum())
    variance = np.append(np.bincount(action, ratio**2, len(expected)), len(ratio) * ratio.var())
    expected = np.append(expected, len(ratio))
    chance = stats.norm.isf(_CHANCE / len(expected)) * np.sqrt(variance)
    prefix = "The logged propensities contradict the logged actions"
    if (surplus := (counted > expected + chance) & (counted > 1.05 * expected) & (expected >= 20)).any():
        return (
            f"{prefix}: some actions are taken {(counted[surplus] / expected[surplus]).max():.2f} "
            "times as often as they imply."
        )
    if len(ratio) >= 100 and counted[-1] + chance[-1] < 0.8 * len(ratio):
        return f"{prefix}: they claim about {len(ratio) / counted[-1]:.2f} times the probability that the logs show."
    return None
