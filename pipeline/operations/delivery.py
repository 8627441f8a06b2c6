"""What a policy has earned in the logs."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from pipeline.schema import Array

_GROUPS = 32


class Steps(NamedTuple):
    """Episodes from their starts, for as long as the policy is seen to act."""

    step: Array  # Its place in its episode.
    reward: Array
    discount: Array  # 0 where the episode terminates.
    weight: Array  # Where gaps in time differ, the discount so far.
    user: Array


def realised_return(steps: Steps, confidence: float) -> dict[str, Any] | None:
    """The mean return of episodes, some of which are cut short: by the end of the logs, or by another policy.

    Dropping those would favour short episodes. So, as Kaplan and Meier do, each step is averaged over the episodes
    that were seen to take it, and weighted by the chance of lasting that long. `unseen` is the weight that is left
    after the longest. The interval is a jackknife's, over groups of users.
    """
    users, user = np.unique(steps.user, return_inverse=True)
    groups = min(_GROUPS, len(users))
    if groups < 2:
        return None

    def measure(rows: Array) -> tuple[float, float]:
        step, weight = steps.step[rows], steps.weight[rows]
        seen = np.maximum(np.bincount(step, weight), np.finfo(float).tiny)
        reward, discount = (np.bincount(step, weight * each[rows]) / seen for each in (steps.reward, steps.discount))
        lasts = np.cumprod(np.append(1.0, discount))
        return float(lasts[:-1] @ reward), float(lasts[-1])

    value, unseen = measure(user >= 0)
    without = [measure(user % groups != group)[0] for group in range(groups)]
    margin = float(stats.t.ppf((1 + confidence) / 2, groups - 1) * np.std(without) * math.sqrt(groups - 1))
    episodes = int((steps.step == 0).sum())
    return {"value": value, "low": value - margin, "high": value + margin, "episodes": episodes, "unseen": unseen}
