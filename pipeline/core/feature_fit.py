"""Choosing and fitting each feature's transform. The rules follow Horizon (arXiv:1811.00260)."""

import numpy as np
from scipy import optimize, stats

from pipeline.schema import Array, Feature, FeatureType

MIN_VALUES = 20  # A feature with fewer is left out.
MAX_ENUM_VALUES = 10
BOXCOX_FLOOR = 1e-4
NOT_NORMAL = 1000  # A D'Agostino-Pearson statistic above this calls for quantiles.
_NORMAL, _PLENTY = 10, 5000  # Of samples from a normal distribution, 99% are below this statistic.


def base_type(values: Array) -> FeatureType | None:
    """The type that the values' range implies, or None if their distribution must decide."""
    if values.min() == values.max() or ((values == 0) | (values == 1)).all():
        return "binary"
    if values.min() >= 0 and values.max() <= 1:
        return "probability"
    if values.min() >= 0 and (values == values.round()).all() and len(np.unique(values)) <= MAX_ENUM_VALUES:
        return "enum"
    return None


def fit_feature(
    source: int,
    values: Array,  # Present values only.
    declared: FeatureType | None = None,
    *,
    boxcox: bool = True,
    quantile: bool = True,
    max_categories: int = 100,
) -> Feature:
    values = values.astype(float)
    kind = declared or base_type(values)
    if kind is None and len(values) >= _PLENTY and _non_normality(values) < _NORMAL:
        kind = "continuous"  # Nothing could make it noticeably more normal, and the search is most of a fit's time.
    if kind == "boxcox" or (kind is None and boxcox):
        feature, transformed = _fit_boxcox(source, values)
        if kind or _boxcox_helps(feature.power, values, transformed):
            return feature
    if kind is None:
        kind = "quantile" if quantile and _non_normality(values) > NOT_NORMAL else "continuous"
    if kind == "enum":
        levels, counts = np.unique(values, return_counts=True)
        commonest = levels[np.argsort(-counts, kind="stable")[:max_categories]]
        return Feature(source, kind, values=tuple(np.sort(commonest).tolist()))
    if kind == "quantile":
        edges = np.quantile(values, np.linspace(0, 1, 21), method="interpolated_inverted_cdf")
        return Feature(source, kind, values=tuple(np.unique(edges.astype(np.float32)).tolist()))
    return Feature(source, kind, *_moments(values)) if kind == "continuous" else Feature(source, kind)


def _moments(values: Array) -> tuple[float, float]:
    mean, std = float(values.mean()), float(values.std(ddof=1))
    return mean, std if std > 1e-6 * abs(mean) else 1.0  # A smaller spread is only rounding noise.


def _non_normality(values: Array) -> float:
    return float(stats.normaltest(values).statistic)


def _fit_boxcox(source: int, values: Array) -> tuple[Feature, Array]:
    logs = np.log(np.maximum(values - values.min(), BOXCOX_FLOOR))
    centred = logs - logs.mean()

    def transform(logs: Array, power: float) -> Array:
        return logs if abs(power) < 1e-6 else np.expm1(power * logs) / power

    # With the logs centred, the Jacobian drops out of the likelihood and only the variance is left.
    power = optimize.minimize_scalar(lambda p: np.log(transform(centred, p).var() + 1e-300), bounds=(-5, 5)).x
    transformed = transform(logs, power)
    return Feature(source, "boxcox", *_moments(transformed), -float(values.min()), float(power)), transformed


def _boxcox_helps(power: float, values: Array, transformed: Array) -> bool:
    if 0.9 <= power <= 1.1 or not 1e-12 < transformed.std() < 1e8:
        return False
    after = _non_normality(transformed)
    return after <= NOT_NORMAL and _non_normality(values) > 10 * after
