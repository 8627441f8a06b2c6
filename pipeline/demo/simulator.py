"""Each day, a user gets a push, an email or nothing.

A message may earn a click, and adds fatigue. Tired users click less and unsubscribe more, and a quiet
day lets them recover. Pushes are not allowed at night. Users also drift away by themselves.
"""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from pipeline.schema import Array

ACTIONS = ("email", "nothing", "push")
_APPEAL = {"commuter": (0.10, 0.0, 0.50), "reader": (0.45, 0.0, 0.10), "dormant": (0.15, 0.0, 0.15)}
_TIRING = (1, -2, 1)
_MOST_FATIGUE, _NIGHT, _DRIFT = 4, 0.25, 0.08

STATES = pd.DataFrame(
    product(_APPEAL, range(_MOST_FATIGUE + 1), (False, True)), columns=["segment", "fatigue", "night"]
)
_segment, _fatigue, _night = (STATES[name].to_numpy() for name in STATES)
ALLOWED = ~(_night[:, None] & (np.array(ACTIONS) == "push"))
STATES["allowed"] = [[action for action, ok in zip(ACTIONS, row, strict=True) if ok] for row in ALLOWED]

CLICK = np.array([_APPEAL[name] for name in _segment]) * 0.65 ** _fatigue[:, None]  # [S, A]
UNSUBSCRIBE = (0.002 + 0.004 * _fatigue[:, None] ** 2) * (np.array(ACTIONS) != "nothing")
STAY = (1 - UNSUBSCRIBE) * (1 - _DRIFT)
_hour = np.where(_night, _NIGHT, 1 - _NIGHT)
START = _hour * (_fatigue < 2) / (2 * len(_APPEAL))
_tired = np.clip(_fatigue[:, None] + _TIRING, 0, _MOST_FATIGUE)
MOVES = (_segment[:, None, None] == _segment) * (_tired[:, :, None] == _fatigue) * _hour  # [S, A, S], if the user stays
_habit = ALLOWED * np.array([0.35, 0.25, 0.40])
LOGGING_POLICY = _habit / _habit.sum(1, keepdims=True)


def requests() -> list[dict[str, Any]]:
    """One for each state."""
    return list(STATES.to_dict("records"))


def true_value(policy: Array, gamma: float, outcome: Array = CLICK) -> float:
    """The expected discounted sum of `outcome` [S, A] under `policy` [S, A]."""
    staying = np.einsum("sa,san->sn", policy * STAY, MOVES)
    return float(START @ np.linalg.solve(np.eye(len(STATES)) - gamma * staying, (policy * outcome).sum(1)))


def simulate(users: int, seed: int, policy: Array = LOGGING_POLICY) -> pd.DataFrame:
    random = np.random.default_rng(seed)

    def draw(probabilities: Array) -> Array:
        return np.asarray(random.multinomial(1, probabilities).argmax(-1))

    user, state = np.arange(users), random.choice(len(STATES), users, p=START)
    days: list[pd.DataFrame] = []
    while len(user):
        action = draw(policy[state])
        clicked, unsubscribed = random.random((2, len(user))) < (CLICK[state, action], UNSUBSCRIBE[state, action])
        done = unsubscribed | (random.random(len(user)) < _DRIFT)
        days.append(
            STATES.iloc[state].assign(
                user=[f"{seed}-{number}" for number in user],
                day=len(days),
                message=np.array(ACTIONS)[action],
                probability=policy[state, action],
                clicked=clicked.astype(int),
                unsubscribed=unsubscribed.astype(int),
                done=done,
            )
        )
        user, state = user[~done], draw(MOVES[state, action])[~done]
    return pd.concat(days, ignore_index=True)
