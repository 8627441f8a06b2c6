"""Normalised rows on a device, from which batches are gathered by index."""

from collections.abc import Iterator
from copy import copy

import numpy as np
import torch
from torch import Tensor

from pipeline.core.features import Encoder
from pipeline.core.transitions import Discounting, is_last, returns_to_go, transitions
from pipeline.schema import Array, Batch, Layout, Observation, Problem, Rows

_VALUES_AT_ONCE = 1 << 18  # Bounds the temporaries of normalising.


def describe(layout: Layout, sample: Rows, discounting: Discounting) -> Problem:
    """Sizes from the layout, and scales from the logged returns of a sample."""
    steps = transitions(sample, Discounting(discounting.gamma, discounting.time_unit))
    last = is_last(sample.episode[steps.row])
    returns = returns_to_go(steps.outcome, steps.discount, last)
    level, spread = returns.mean(0), returns.std(0)
    scale = np.where(spread > 1e-6 * np.abs(level), spread, np.where(level, np.abs(level), 1.0))
    encoder = Encoder(layout)
    return Problem(
        kind=layout.kind,
        state_width=encoder.state.width,
        choices=layout.choices,
        action_width=encoder.action_width,
        scale=tuple(scale.tolist()),
        level=tuple((level / scale).tolist()),
        horizon=1 / max(1 - float(steps.discount.mean()), 1 / (1 + len(last))),
    )


def bytes_per_row(layout: Layout) -> int:
    """About what a row takes in a pool, or raw on its way there."""
    encoder = Encoder(layout)
    described = max(encoder.action_width, len(layout.action_fields))
    return (
        4 * (max(encoder.state.width, len(layout.state)) + layout.choices * described) + layout.choices + 64
    )


def rows_at_once(choices: int) -> int:
    return max(1, 65_536 // max(16, choices))


class Pool:
    """Whole episodes, and which of their transitions may be sampled (all, unless `use` picks some)."""

    def __init__(
        self, rows: Rows, layout: Layout, problem: Problem, device: torch.device, use: Array | None = None
    ) -> None:
        self.rows, self.problem, self.device = rows, problem, device
        self.use = np.arange(rows.starts_transition.sum()) if use is None else use
        encoder = Encoder(layout).to(device)
        raw = (rows.state, rows.allowed, rows.candidates)
        blank = encoder(*(self._put(column[:0]) for column in raw))
        self.seen = Observation(*(column.new_empty(len(rows), *column.shape[1:]) for column in blank))
        size = max(1, 4 * _VALUES_AT_ONCE // bytes_per_row(layout))
        for at in range(0, len(rows), size):
            block = encoder(*(self._put(column[at : at + size]) for column in raw))
            for column, values in zip(self.seen, block, strict=True):
                column[at : at + size] = values
        action = self._put(rows.action)
        self.action = encoder.action(action) if layout.kind == "continuous" else action.long()
        self.outcome = self._put(rows.outcome / problem.scale).float()
        self._tables: dict[Discounting, tuple[Tensor, ...]] = {}

    def __len__(self) -> int:
        return len(self.use)

    def restricted(self, use: Array) -> "Pool":
        """The same rows, of which other transitions are sampled."""
        view = copy(self)
        view.use, view._tables = use, {}
        return view

    def scaled_for(self, problem: Problem) -> "Pool":
        """The same rows, with outcomes in another problem's units."""
        if problem.scale == self.problem.scale:
            return self
        view = self.restricted(self.use)
        view.problem = problem
        view.outcome = self._put(self.rows.outcome / problem.scale).float()
        return view

    def observe(self, row: Tensor) -> Observation:
        return Observation(*(column.index_select(0, row) for column in self.seen))

    def blocks(self, row: Array) -> Iterator[tuple[Tensor, Observation]]:
        """The given rows, few enough at a time for a network to score all their actions."""
        for block in self._put(row).split(rows_at_once(self.problem.choices)):
            yield block, self.observe(block)

    def batches(self, index: Tensor, noise: Tensor, discounting: Discounting) -> list[Batch]:
        """A batch per row of `index` [K, B]. They are gathered together, which saves kernel launches."""
        table = self._table(discounting)
        row, next_row, reward, discount, has_next_action = (c.index_select(0, index.flatten()) for c in table)
        columns = (
            *self.observe(row),
            *self.observe(next_row),
            self.action.index_select(0, row),
            self.action.index_select(0, next_row),
            *(has_next_action, reward, discount, self.outcome.index_select(0, row), row, next_row),
        )
        parts = zip(*(column.unflatten(0, index.shape) for column in columns), noise, strict=True)
        return [Batch(Observation(*part[:3]), Observation(*part[3:6]), *part[6:]) for part in parts]

    def _table(self, discounting: Discounting) -> tuple[Tensor, ...]:
        if discounting not in self._tables:
            steps = transitions(self.rows, discounting)
            reward, discount = (
                (steps.outcome[:, 0] / self.problem.scale[0]).astype("f4"),
                steps.discount.astype("f4"),
            )
            columns = (steps.row, steps.next_row, reward, discount, steps.has_next_action)
            self._tables[discounting] = tuple(self._put(c[self.use]) for c in columns)
        return self._tables[discounting]

    def _put(self, values: Array) -> Tensor:
        return torch.tensor(values, device=self.device)
