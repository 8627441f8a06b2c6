"""How far one feature has moved. Each measure is lowered by what chance could explain.

A better policy leads to other states, which is no fault. So distributions are compared where episodes start, and
later rows count only if their values are unlike any that were seen.
"""

from typing import NamedTuple

import numpy as np

from pipeline.schema import Array

_MARGIN = 0.1  # Of a number's range: how far beyond it is still ordinary.
_BY_DAY = 0.5


class Profile(NamedTuple):
    edges: list[float]  # Deciles of the starts, or every category.
    shares: list[float]  # Of the starts: below, at and above each edge, and missing.
    starts: int
    low: float | None  # Of every row.
    high: float | None
    has_gaps: bool
    by_day: bool = False  # It differs from one day to the next, as a date or a weekday does.


def profile_of(values: Array, first: Array, day: Array, *, categories: bool) -> Profile:
    present, starts = values[np.isfinite(values)].astype(float), values[first]
    known = starts[np.isfinite(starts)]
    deciles = known if categories or not len(known) else np.quantile(known, np.arange(1, 10) / 10, method="lower")
    edges = np.unique(deciles).tolist()
    margin = 0 if categories or not len(present) else _MARGIN * np.ptp(present)
    low, high = (present.min() - margin, present.max() + margin) if len(present) else (None, None)
    profile = Profile(edges, _shares(edges, starts).tolist(), len(starts), low, high, len(present) < len(values))
    days = day[first]
    return profile._replace(by_day=any(shift(profile, starts[days == each]) > _BY_DAY for each in np.unique(days)))


def shift(profile: Profile, starts: Array) -> float:
    """The total variation distance between the two histograms."""
    if not len(starts):
        return 0.0
    shares = np.array(profile.shares)
    chance = np.sqrt(shares * (1 - shares)).sum() / 2 * np.sqrt(1 / len(starts) + 1 / profile.starts)
    return float(abs(_shares(profile.edges, starts) - shares).sum() / 2 - max(chance, len(starts) ** -0.5))


def unseen(profile: Profile, values: Array, episodes: int) -> float:
    """The share of values that are newly missing or out of range, as the code of a new category is."""
    inside = False if profile.low is None else (values >= profile.low) & (values <= profile.high)
    ordinary = np.where(np.isfinite(values), inside, profile.has_gaps)
    return float(1 - ordinary.mean() - episodes**-0.5 - profile.starts**-0.5)


def _shares(edges: list[float], values: Array) -> Array:
    place = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    place[~np.isfinite(values)] = 2 * len(edges) + 1
    return np.bincount(place, minlength=2 * len(edges) + 2) / len(values)
