"""MAGIC (arXiv:1604.00923): the blend of partly model-based estimates with the least estimated error."""

import numpy as np
from scipy.optimize import nnls

from pipeline.schema import Array

_HORIZONS = 25


def horizons(steps: int) -> Array:
    """Distinct numbers of steps to trust the weights for: 0 is the direct method, and `steps` is WDR."""
    return np.unique(np.linspace(0, steps, _HORIZONS).round().astype(int))


def bias(partial: Array, wdr_interval: Array) -> Array:
    return np.asarray(np.abs(partial - np.clip(partial, *wdr_interval)))


def covariances(deviations: Array, counts: Array) -> Array:
    """[B, J, J] of the sums of `deviations` [units, J] from their mean, in each resample [units, B]."""
    units, width = deviations.shape
    products = (deviations[:, :, None] * deviations[:, None, :]).reshape(units, -1)
    sums = counts.T @ deviations
    scatter = (counts.T @ products).reshape(-1, width, width) - sums[:, :, None] * sums[:, None, :] / units
    return np.asarray(scatter * units / (units - 1))


def blend(covariance: Array, bias: Array) -> Array:
    """The `x >= 0` that sums to 1 and minimises `x'(covariance + bias bias')x`."""
    error = covariance + np.outer(bias, bias)
    sizes, axes = np.linalg.eigh(error / max(error.diagonal().max(), 1e-300))
    root = (axes * np.sqrt(np.maximum(sizes, 1e-9))).T
    # Least squares against "x sums to 1" gives the constrained minimum, up to its scale.
    x = nnls(np.vstack([root, np.ones(len(bias))]), np.append(np.zeros(len(bias)), 1.0), maxiter=10_000)[0]
    return np.asarray(x / x.sum())
