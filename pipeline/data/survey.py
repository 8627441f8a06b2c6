"""The one pass over the logs that finds their features and actions. It runs on Spark's executors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from pipeline.data.arrays import Path, elements, lengths, merged, unbundled
from pipeline.data.fields import Survey
from pipeline.data.limits import MAX_CHOICES
from pipeline.schema import ActionKind

_BLOCK_BYTES = 16 << 20  # The work on a batch is by feature, so it pays to join small ones.


class Seen:
    def __init__(self, kind: ActionKind | None, types: Mapping[str, str]) -> None:
        self.kind = kind  # None if the action's values must tell.
        self.state = Survey(types)
        self.action = Survey(name_all=kind in (None, "discrete"))
        self.offered = Survey(types) if kind == "parametric" else Survey(name_all=True)
        self.most = 0  # The longest list of allowed actions.

    def add(self, other: "Seen") -> None:
        for name in ("state", "action", "offered"):
            getattr(self, name).add(getattr(other, name))
        self.most = max(self.most, other.most)

    def see(self, batches: Iterable[pa.RecordBatch], state: Sequence[Path], action: Sequence[Path]) -> Iterator["Seen"]:
        for block in _blocks(batches):
            self.state.see(unbundled(block["state"], state))
            if self.kind != "parametric":
                self.action.see(unbundled(block["action"], action))
            if "allowed" in block:
                self.most = max(self.most, int(lengths(block["allowed"]).max(initial=0)))
                if self.most <= MAX_CHOICES or self.kind != "parametric":
                    self.offered.see({("action",): elements(block["allowed"]).values})
        yield self


def _blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, pa.Array]]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.get_total_buffer_size()) > _BLOCK_BYTES:
            yield merged(held)
            held, size = [], 0
    if held:
        yield merged(held)
