"""Features that give away the reward or the action, and so were probably not known before the decision."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.schema import Array, Field

_GIVES_AWAY = 0.98  # The share of the variation that one feature explains.
_FEWEST_ROWS = 30
_ROWS_PER_GROUP = 10  # With fewer, any feature would seem to explain a lot.


def leaks(state: Array, fields: Sequence[Field], target: Array, categorical: bool) -> Iterator[Field]:
    known = np.isfinite(target)
    state, target = state[known], target[known]
    if len(target) < _FEWEST_ROWS or target.min() == target.max():
        return
    codes = np.unique(target, return_inverse=True)[1]
    for field, values in zip(fields, state.T, strict=True):
        groups = _groups(values, ordered=field.levels is None)
        if groups.max() * 3 > len(groups):
            continue
        explained = _purity(groups, codes) if categorical else max(_variance(groups, target), _linear(values, target))
        if explained > _GIVES_AWAY:
            yield field


def _groups(values: Array, ordered: bool) -> Array:
    """By value, or else by quantile. Missing values are a group too."""
    present, most = values[~np.isnan(values)], min(200, len(values) // _ROWS_PER_GROUP)
    edges = np.unique(present)
    if ordered and len(edges) > most:
        edges = np.unique(np.quantile(present, np.linspace(0, 1, most), method="lower"))
    return np.asarray(np.searchsorted(edges, values))


def _variance(groups: Array, target: Array) -> float:
    means = np.bincount(groups, target) / np.maximum(np.bincount(groups), 1)
    return float(1 - (target - means[groups]).var() / target.var())


def _linear(values: Array, target: Array) -> float:
    usable = np.isfinite(values).all() and values.min() < values.max()
    return float(np.corrcoef(values, target)[0, 1] ** 2) if usable else 0.0


def _purity(groups: Array, codes: Array) -> float:
    """Goodman and Kruskal's tau."""
    pairs, counts = np.unique(groups * (codes.max() + 1) + codes, return_counts=True)
    within = (counts**2 / np.bincount(groups)[pairs // (codes.max() + 1)]).sum() / len(codes)
    overall = ((np.bincount(codes) / len(codes)) ** 2).sum()
    return float((within - overall) / (1 - overall))
