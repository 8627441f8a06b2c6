"""Normalised rows on a device, from which batches are gathered by index."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.core.features import Encoder
from pipeline.core.pixels import frame_stacks
from pipeline.core.transitions import Discounting, is_last, returns_to_go, transitions
from pipeline.schema import Array, Layout, Observation, Problem, Rows

_BYTES_AT_ONCE = 1 << 20  # Bounds the temporaries of normalising.


def describe(layout: Layout, sample: Rows, discounting: Discounting) -> Problem:
    """Sizes from the layout, and scales from the logged returns of a sample."""
    steps = transitions(sample, Discounting(discounting.gamma, discounting.time_unit))
    last = is_last(sample.episode[steps.row])
    returns = returns_to_go(steps.outcome, steps.discount, last)
    level, spread = returns.mean(0), returns.std(0)
    scale = np.where(spread > 1e-6 * np.abs(level), spread, np.where(level, np.abs(level), 1.0))
    encoder, items = Encoder(layout), torch.from_numpy(np.array(layout.items, np.float32))
    return Problem(
        kind=layout.kind,
        state_width=encoder.state_width,
        vector_width=encoder.state.width,
        choices=layout.choices,
        action_width=encoder.action_width,
        pixels=layout.pixels,
        frames=layout.frames,
        scale=tuple(scale.tolist()),
        level=tuple((level / scale).tolist()),
        horizon=1 / max(1 - float(steps.discount.mean()), 1 / (1 + len(last))),
        episode_length=len(last) / int(last.sum()),
        items=tuple(map(tuple, encoder.candidate(items).tolist())) if layout.items else (),
        transitions=len(last),
    )


def bytes_per_row(layout: Layout) -> int:
    """About what a row takes in a pool, or raw on its way there."""
    encoder = Encoder(layout)
    floats = max(encoder.state_width, len(layout.state)) + layout.choices * max(
        encoder.action_width, len(layout.action_fields)
    )
    return 4 * floats + layout.choices + int(np.prod(layout.picture)) + 64


def rows_at_once(layout: Layout) -> int:
    """Few enough for a network to score all their actions, or to look at all their pictures."""
    return max(1, 65_536 // max(16, layout.choices, int(np.prod(layout.pixels)) // 64))


def _without_features(rows: Rows) -> Rows:
    nothing = np.empty((len(rows), 0), np.float32)
    return replace(rows, state=nothing, allowed=nothing, candidates=nothing)


class Pool:
    """Whole episodes, and which of their transitions may be sampled (all, unless `use` picks some).

    The rows may come in pieces. Their raw features are never joined, and `rows` keeps none.
    """

    def __init__(
        self, given: Rows | list[Rows], layout: Layout, problem: Problem, device: torch.device, use: Array | None = None
    ) -> None:
        pieces = [given] if isinstance(given, Rows) else given
        rows = Rows.join([_without_features(piece) for piece in pieces])
        self.rows, self.layout, self.problem, self.device = rows, layout, problem, device
        self.use = np.arange(rows.starts_transition.sum()) if use is None else use
        # Each picture is held once, and stacked when it is gathered.
        self._pictures, self._stacks = self.put(rows.picture), self.put(frame_stacks(rows, layout.frames))
        encoder, size = Encoder(layout).to(device), max(1, _BYTES_AT_ONCE // bytes_per_row(layout))
        self._columns: list[Tensor] = []
        span = slice(0, 0)
        for block in (piece[at : at + size] for piece in pieces for at in range(0, len(piece), size)):
            raw = map(self.put, (block.state, block.allowed, block.candidates))
            span = slice(span.stop, span.stop + len(block))
            encoded = encoder(*raw, self._pictures[self._stacks[span]].flatten(1, 2))[:3]
            self._columns = self._columns or [values.new_empty(len(rows), *values.shape[1:]) for values in encoded]
            for column, values in zip(self._columns, encoded, strict=True):
                column[span] = values
        action = self.put(rows.action)
        self.action = encoder.action(action) if layout.kind == "continuous" else action.long()
        self.density_factor = Encoder(layout).action.density_factor
        self.observation_bytes = bytes_per_row(layout) + int(np.prod(layout.pixels))

    def view(self, *, use: Array | None = None, problem: Problem | None = None) -> "Pool":
        """The same rows, with other transitions to sample, or with outcomes in another problem's units."""
        view = copy(self)
        view.use, view.problem = self.use if use is None else use, problem or self.problem
        return view

    def observe(self, row: Tensor) -> Observation:
        state, allowed, candidates = (column.index_select(0, row) for column in self._columns)
        if not self.layout.pictures:
            return Observation(state, allowed, candidates, self._pictures.new_empty(len(row), 0, 0, 0))
        return Observation(state, allowed, candidates, self._pictures[self._stacks[row]].flatten(1, 2))

    def blocks(self, row: Array) -> Iterator[tuple[Tensor, Observation]]:
        for block in self.put(row).split(rows_at_once(self.layout)):
            yield block, self.observe(block)

    def put(self, values: Array) -> Tensor:
        """On a CPU it may share their memory."""
        return torch.as_tensor(np.require(values, requirements=["C", "W"]), device=self.device)
