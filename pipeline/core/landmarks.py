"""Dividing states into cells, so that a table can hold what is peculiar to each."""

import torch
from torch import Tensor, nn

from pipeline.core.linear import product
from pipeline.schema import Observation, Problem

_UNUSED = -1e30
_MOST_CELLS, _MOST_NUMBERS, _ROWS_PER_CELL = 1024, 1 << 17, 100


class Cells(nn.Module):
    """A state's cell is its nearest landmark. If the states are few, each has its own."""

    landmarks: Tensor  # [M, D]
    offsets: Tensor  # [M]

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("landmarks", torch.zeros(count, width))
        self.register_buffer("offsets", torch.zeros(count))

    def place(self, states: Tensor) -> None:
        """Spread the landmarks over these states, as k-means++ seeds its centres."""
        points, weight = states.cpu().unique(dim=0, return_counts=True)
        random, distance = torch.Generator().manual_seed(0), torch.full((len(points),), 1e12)
        self.offsets.fill_(_UNUSED)
        for index in range(len(self.offsets)):
            if not distance.any():
                break
            chosen = points[torch.multinomial(weight * distance, 1, generator=random)[0]]
            self.landmarks[index], self.offsets[index] = chosen, -chosen.square().sum() / 2
            distance = distance.minimum((points - chosen).square().sum(1))

    def forward(self, state: Tensor) -> Tensor:  # [B, D] to [B]
        return product(state, self.landmarks, self.offsets, training=self.training).max(-1).indices


class Table(nn.Module):
    """Like `ActionValues`: a value for each cell, and on top of it one for each discrete action there."""

    def __init__(self, problem: Problem, outputs: int) -> None:
        super().__init__()
        own = problem.choices if problem.kind == "discrete" else 0
        widest = max(own, problem.state_width)
        count = max(1, min(_MOST_CELLS, problem.transitions // _ROWS_PER_CELL, _MOST_NUMBERS // widest))
        self.cells, self.level = Cells(count, problem.state_width), problem.level[0]
        self.shared, self.own = (nn.Parameter(torch.zeros(count, outputs, n)) for n in (1, own))

    def forward(self, seen: Observation, cell: Tensor) -> Tensor:  # [B, outputs, A]
        # Adam moves every weight about as far, and values lie further apart than advantages.
        value = self.level + 4 * self.shared.index_select(0, cell)
        return (
            value + self.own.index_select(0, cell) if self.own.numel() else value.expand(-1, -1, seen.allowed.shape[1])
        )
