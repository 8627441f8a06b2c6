"""The evaluation page: one row per held-out transition, with all that the estimators need of one policy.

No field has a column per action, so a page's size does not depend on how many there are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from pipeline.core.transitions import is_last, returns_to_go
from pipeline.errors import PipelineError
from pipeline.schema import Array

_MAX_SEGMENTS = 12


def largest_segments(segment: Array, first: Array) -> Iterator[tuple[str, Array]]:
    """Each one's name and its rows [n] bool. An episode belongs to the segment of its first row."""
    labels, code, sizes = np.unique(segment[first], return_inverse=True, return_counts=True)
    for index in np.argsort(-sizes, kind="stable")[:_MAX_SEGMENTS]:
        yield str(labels[index]), (code == index)[np.cumsum(first) - 1]


@dataclass(frozen=True, kw_only=True)
class Page:
    episode: Array  # [n] One number for each full id.
    sequence_number: Array  # [n] Position in the episode, from 0.
    user: Array  # [n] Episodes of one user are resampled together.
    propensity: Array  # [n] The logging policy's probability, or density, of the logged action.
    probability: Array  # [n] The policy's.
    allowed_mass: Array  # [n] The policy's probability of all allowed actions, less any that it gives others.
    reward: Array  # [n, K] The reward, then the metrics.
    discount: Array  # [n]
    q: Array  # [n, K] Fitted value of the logged action.
    v: Array  # [n, K] Fitted value of the state, under the policy.
    tail_value: Array  # [n, K] Fitted value of the next state on a truncated episode's last row, else 0.
    model_reward: Array  # [n, K] Fitted one-step reward of the logged action.
    policy_reward: Array  # [n, K] Its expectation under the policy.
    visit_ratio: Array  # [n] Discounted visits to the state under the policy, over visits in the logs.
    history_visit_ratio: Array  # [n] The same, with the recent past counted as part of the state.
    other_bandwidths: Array | None = None  # [n, 2] Continuous: `probability` at half and twice the spread.
    segment: Array | None = None  # [n]
    segment_visit_ratio: Array | None = None  # [n] `visit_ratio`, fitted within the row's segment.
    logged_value: Array | None = None  # [n, K] Filled by `compute_values`.

    def __len__(self) -> int:
        return len(self.episode)

    def __getitem__(self, index: Array) -> "Page":
        return Page(**{name: column[index] for name, column in self._columns().items()})

    @staticmethod
    def append(pages: Sequence["Page"]) -> "Page":
        columns = [page._columns() for page in pages]
        if any(other.keys() != columns[0].keys() for other in columns):
            raise PipelineError("evaluation pages cannot be appended: a field is in one and not in another")
        return Page(**{name: np.concatenate([page[name] for page in columns]) for name in columns[0]})

    def sort(self) -> "Page":
        """Linear in time for pages appended from sorted ones, whose runs a stable sort only merges."""
        key = self.episode * (int(self.sequence_number.max(initial=0)) + 1) + self.sequence_number
        return self[np.argsort(key, kind="stable")]

    def compute_values(self) -> "Page":
        """Discounted logged returns from each row on; partial ones in a truncated episode."""
        return replace(self, logged_value=returns_to_go(self.reward, self.discount, self.last))

    def validate(self) -> "Page":
        def check(holds: bool | np.bool_, problem: str) -> None:
            if not holds:
                raise PipelineError(f"the evaluation page is invalid: {problem}")

        check(len(self) > 0, "it is empty")
        for name, column in self._columns().items():
            check(len(column) == len(self), f"{name} has {len(column)} rows, not {len(self)}")
            check(name == "segment" or np.isfinite(column).all(), f"{name} is not finite")
        models = (self.q, self.v, self.tail_value, self.model_reward, self.policy_reward)
        check(all(model.shape == self.reward.shape for model in models), "a model lacks an outcome")
        check((np.diff(self.episode) >= 0).all(), "episodes are not contiguous")
        expected = np.where(self.first, 0, np.roll(self.sequence_number, 1) + 1)
        check((self.sequence_number == expected).all(), "an episode's rows are missing, repeated or out of order")
        check((self.propensity > 0).all(), "a propensity is not positive")
        check((np.abs(self.allowed_mass - 1) < 1e-2).all(), "the policy is not a distribution over the allowed actions")
        return self

    @cached_property
    def last(self) -> Array:
        return is_last(self.episode)

    @cached_property
    def first(self) -> Array:
        return np.roll(self.last, 1)

    @cached_property
    def ratio(self) -> Array:
        return np.asarray(self.probability / self.propensity)

    def _columns(self) -> dict[str, Array]:
        return {f.name: column for f in fields(self) if (column := getattr(self, f.name)) is not None}
