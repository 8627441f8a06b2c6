"""What a CUDA graph does, for a CPU: a step is recorded as torch's own operators, and then replayed.

A replay has no modules, autograd or views to go through, and reuses a few buffers that stay in the cache.
It runs the same kernels, so its results are the same to the last bit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pipeline.training.graphs import Program, average, run_eagerly

CAN_REPLAY = hasattr(UntypedStorage, "_swap_data_ptr_")  # An older torch, on a bare GPU machine, may lack it.
_MOST_BYTES = 128 << 20  # A larger step gains little, and would keep its buffers between steps.
# The commonest operators that can write straight into `out`.
_WRITERS = {"mm", "addmm", "cat", "stack", "gather", "index_select", "where", "clamp", "amin"}
_WRITERS |= {"add", "sub", "mul", "div", "neg", "pow", "exp", "log", "sqrt", "tanh", "sigmoid"}
Call = Callable[[], object]


class Tape:
    """Runs a step on batches of one shape. The step must follow the rules of CUDA graphs (see `Phase`)."""

    def __init__(self, first: Any) -> None:
        self._batch = tree_map_only(Tensor, lambda each: each.clone(memory_format=torch.contiguous_format), first)
        self._inputs, self._runs = tree_leaves(self._batch), 0
        self._calls: list[Call] | None = None

    def play(self, step: Callable[[Any], Iterator[Tensor]], batch: Any) -> None:
        """The second run is the one recorded, since the first may make things to keep."""
        torch._foreach_copy_(self._inputs, tree_leaves(batch))
        self._runs += 1
        if self._calls:
            _replay(self._calls)
        elif self._runs == 2:
            self._calls = _placed(_Recorder().run(partial(step, self._batch)))
        else:
            run_eagerly(partial(step, self._batch))


@torch.inference_mode()
def _replay(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


@dataclass(eq=False)
class _Buffer:
    """Stands for memory that the step itself allocates."""

    size: int
    last_use: int = 0
    storage: UntypedStorage | None = None


@dataclass
class _View:
    buffer: _Buffer
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    def tensor(self) -> Tensor:
        assert self.buffer.storage is not None
        return torch.empty(0, dtype=self.dtype).set_(self.buffer.storage, *self.geometry)


class _Entry(NamedTuple):
    operator: Any
    tensors: tuple[Any, Any, Any]  # Its arguments, its keywords, and its results if they are new.
    buffers: list[_Buffer]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[_Entry] = []
        self._buffers: WeakKeyDictionary[UntypedStorage, _Buffer] = WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would take seconds to import its compiler.

    def run(self, program: Program) -> list[_Entry]:
        running = program()
        while True:
            with self:
                tensor = next(running, None)
            if tensor is None:
                return self.entries
            average(tensor)
            self._note(average, (tensor,), {})

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if torch.Tag.inplace_view in operator.tags or operator is torch.ops.aten.scalar_tensor.default:
            return result
        if operator._schema.is_mutable:
            self._note(operator._op, args, kwargs)
        elif _storages(result).keys().isdisjoint(_storages((args, kwargs))):  # Else it is a view.
            self._buffers.update({storage: _Buffer(storage.nbytes()) for storage in _storages(result)})
            self._note(operator, args, kwargs, result)
        return result

    def _note(self, operator: Any, args: Any, kwargs: Any, result: Any = None) -> None:
        tensors = (args, kwargs, result)
        buffers = [self._buffers[storage] for storage in _storages(tensors) if storage in self._buffers]
        for buffer in buffers:
            buffer.last_use = len(self.entries)
        self.entries.append(_Entry(operator, tree_map_only(Tensor, self._named, tensors), buffers))

    def _named(self, tensor: Tensor) -> _View | Tensor:
        buffer = self._buffers.get(tensor.untyped_storage())
        geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        return _View(buffer, tensor.dtype, geometry) if buffer else tensor.detach()


def _storages(tree: Any) -> dict[UntypedStorage, None]:
    return {leaf.untyped_storage(): None for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}


def _placed(entries: Sequence[_Entry]) -> list[Call] | None:
    """A buffer takes the memory that was given up last. None if they need too much."""
    spare: dict[int, list[UntypedStorage | None]] = defaultdict(list)
    calls, total = [], 0
    for index, (operator, tensors, buffers) in enumerate(entries):
        for new in (buffer for buffer in buffers if buffer.storage is None):
            if (total := total + new.size * (not spare[new.size])) > _MOST_BYTES:
                return None
            new.storage = spare[new.size].pop() if spare[new.size] else UntypedStorage(new.size)
        calls.append(_call(operator, *tree_map_only(_View, _View.tensor, tensors)))
        for done in (buffer for buffer in buffers if buffer.last_use == index):
            spare[done.size].append(done.storage)
    return calls


def _call(operator: Any, args: Any, kwargs: Any, result: Any) -> Call:
    if result is None:
        return partial(operator, *args, **kwargs)
    if operator is torch.ops.aten._to_copy.default:
        return partial(result.copy_, args[0])
    if (name := operator.overloadpacket.__name__) in _WRITERS:
        return partial(getattr(torch, name), *args, **kwargs, out=result)
    run = partial(operator._op, *args, **kwargs)
    wanted = [(index, each.untyped_storage()) for index, each in enumerate(tree_leaves(result)) if each is not None]

    def take_over() -> None:
        """The views that later calls hold then see the new results, with nothing copied."""
        made = run()
        for index, storage in wanted:
            storage._swap_data_ptr_((made if isinstance(made, Tensor) else made[index]).untyped_storage())

    return take_over
