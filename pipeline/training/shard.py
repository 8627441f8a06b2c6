"""Which transitions each worker holds, and when.

The parts' transitions form one sequence, and each worker takes an equal stretch of it, whatever the
number and sizes of the files. A stretch that is too large for the pool is a ring, seen one window
(a *rotation*) at a time. So every row has the same chance, and a pool's contents depend only on the
seed, the rank and the rotation.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.schema import Array, Part, Rows

_LEAST_STEPS = 50  # Of a rotation, where there is a choice. Fewer would weigh the windows unevenly.
_MOST_PASSES = 16  # Each reads the whole shard again.


class Shard:
    def __init__(
        self, parts: Sequence[Part], read: Callable[[Part], Rows], *, rank: int, workers: int, pool_rows: int, seed: int
    ) -> None:
        self.parts, self.read = parts, read
        self.edges = np.cumsum([0, *(part.transitions for part in parts)])
        total, rows = int(self.edges[-1]), sum(part.rows for part in parts)
        self.start = total * rank // workers
        self.size = max(1, total * (rank + 1) // workers - self.start)
        self.rows = rows / workers  # The same on every worker, as is what follows from it.
        self.windows = math.ceil(self.rows / pool_rows)
        self.offset = int(np.random.default_rng([seed, rank]).integers(self.size)) if self.windows > 1 else 0

    def rotations(self, steps: int, batch_size: int) -> int:
        """Whole passes around the ring. A learner that dwelt on one window would forget the others."""
        passes = min(round(steps * batch_size / self.rows), steps // (_LEAST_STEPS * self.windows), _MOST_PASSES)
        return 1 if self.windows == 1 else self.windows * max(1, passes)

    def load(self, rotation: int) -> tuple[list[Rows], Array]:
        """Whole episodes from each part, and the positions among their transitions of those in this window."""
        window = rotation % self.windows
        first, end = (self.size * k // self.windows for k in (window, window + 1))
        wanted = self.start + (self.offset + np.arange(first, max(end, first + 1))) % self.size
        wanted.sort(kind="stable")
        cuts = np.searchsorted(wanted, self.edges)
        kept, use = [], []
        for index in np.flatnonzero(np.diff(cuts)):
            rows = self.read(self.parts[index])
            starts, episode = rows.starts_transition, rows.episode
            chosen = np.zeros(len(rows), bool)
            chosen[np.flatnonzero(starts)[wanted[cuts[index] : cuts[index + 1]] - self.edges[index]]] = True
            needed = np.isin(episode, episode[chosen], kind="table")
            kept.append(rows if needed.all() else rows[needed])
            use.append(chosen[needed & starts])
        return kept, np.flatnonzero(np.concatenate(use))

    def stream(self, rotations: Sequence[int]) -> Iterator[tuple[list[Rows], Array]]:
        """Load each rotation in a background thread while the one before it is in use."""
        with ThreadPoolExecutor(1) as thread:
            pending = [thread.submit(self.load, rotation) for rotation in rotations[:1]]
            for position in range(1, len(rotations) + 1):
                loaded = pending.pop().result()
                pending += [thread.submit(self.load, rotation) for rotation in rotations[position:][:1]]
                yield loaded
