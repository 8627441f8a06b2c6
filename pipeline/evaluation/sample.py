"""The held-out episodes, and what each policy would do in them."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pipeline.core.features import ActionScaler
from pipeline.core.policies import log_probability
from pipeline.core.transitions import Discounting, is_last
from pipeline.schema import Array, Ending, Feature, Field, Layout, Rows
from pipeline.training.pool import Pool, describe

FOLDS = 2
LOGGED = "logged"  # The name of the policy that made the logs.


@dataclass(frozen=True)
class Sample:
    rows: Rows  # `extra` may hold `segment`, and `user` when several episodes belong to one.
    layout: Layout
    discounting: Discounting
    # Per row: a policy's whole output (see `core.policies`), or just its probability of the logged action.
    policies: dict[str, Array]
    seed: int = 0

    @property
    def user(self) -> Array:
        """[n] What is resampled, and dealt into folds, as a whole. Numbered from 0."""
        owner = self.rows.extra.get("user", self.rows.episode)
        last = is_last(owner)
        return np.cumsum(last) - last

    def fold_of_transitions(self) -> Array:
        user = self.user[self.rows.starts_transition]
        last = is_last(user)
        return (np.cumsum(last) - last) % FOLDS

    def pool(self) -> Pool:
        problem = describe(self.layout, self.rows, self.discounting)
        return Pool(self.rows, self.layout, problem, torch.device("cpu"))

    def logged_propensity(self) -> Array:
        """[n] In the units of the policies: a density is one over scaled actions."""
        return self.rows.propensity * ActionScaler(self.layout.low, self.layout.high).density_factor

    def probability_of_logged(self, policy: Array) -> Array:
        """[n] A logged action beyond a policy's bounds has none."""
        scaler, action = ActionScaler(self.layout.low, self.layout.high), torch.tensor(self.rows.action)
        if policy.ndim == 1:
            return policy * scaler.density_factor
        action = scaler.unclipped(action) if policy.ndim == 3 else action.long()
        return log_probability(torch.from_numpy(policy).double(), action).exp().numpy()


def into_windows(rows: Rows, layout: Layout, length: float, observed_until: Array | None = None) -> tuple[Rows, Layout]:
    """Cut histories into windows that end like terminal episodes, and drop those that were not seen whole.

    `length` is in steps; or in time, given how long after its first row each row's history was observed.
    The state gains the share of the window that is left, on which a value depends.
    """
    terminated = (rows.ending[rows.ending != Ending.NONE] == Ending.TERMINAL)[rows.episode][rows.acted]
    until = None if observed_until is None else observed_until[rows.acted]
    user, rows = rows.episode[rows.acted], rows[rows.acted]
    last = is_last(user)
    first = np.flatnonzero(np.roll(last, 1))
    clock = np.arange(len(rows)) - np.repeat(first, np.diff([*first, len(rows)])) if until is None else rows.time

    # Each window starts at the first decision that the one before it left out.
    ordered = user + 1j * clock  # Complex numbers sort by their real part first.
    following = np.searchsorted(ordered, ordered + 1j * length)
    opens, starts = np.zeros(len(rows), bool), first
    while len(starts):
        opens[starts] = True
        starts = following[starts][~last[following[starts] - 1]]
    start = np.flatnonzero(opens)[np.cumsum(opens) - 1]

    whole = terminated | (following[start] - start == length) if until is None else clock[start] + length <= until
    left = (1 - (clock - clock[start]) / length).astype(np.float32)
    windows = replace(
        rows,
        state=np.column_stack([rows.state, left]),
        ending=np.where(is_last(start), Ending.TERMINAL, Ending.NONE).astype(np.int8),
        extra={**rows.extra, "user": user},
    )
    feature = Feature(len(layout.state), "continuous", mean=0.5, std=0.3)
    state, features = (*layout.state, Field(("", "window left"))), (*layout.state_features, feature)
    return windows[whole], replace(layout, state=state, state_features=features)
