"""Running a program of updates, eagerly or as CUDA graphs.

A *program* is a generator that yields each tensor that the workers must average before it goes on.
With one worker it yields nothing, and so is captured as a single graph.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Program = Callable[[], Iterator[Tensor]]
Result = TypeVar("Result")


def average(tensor: Tensor) -> None:
    dist.all_reduce(tensor)
    tensor /= dist.get_world_size()


def run_eagerly(program: Program) -> None:
    for tensor in program():
        average(tensor)


def alone(program: Generator[Tensor, None, Result]) -> Result:
    """Run it as the only worker, with nothing to average, and give what it returns."""
    while True:
        try:
            next(program)
        except StopIteration as end:
            result: Result = end.value
            return result


def side_by_side(learners: Iterable[Iterator[None]]) -> None:
    """Each iterator queues a little work on the GPU at each turn. On separate streams, their small kernels overlap."""
    torch.cuda.synchronize()
    turns = deque((learner, torch.cuda.Stream()) for learner in learners)
    while turns:
        learner, stream = turns.popleft()
        with torch.cuda.stream(stream):
            turns.extend((learner, stream) for _ in islice(learner, 1))
    torch.cuda.synchronize()


def run_and_capture(program: Program) -> Callable[[], None]:
    """Run the program once, and return a function that replays it."""
    # Capture needs a run on a side stream first, so that lazy state such as Adam's exists. A graph keeps that
    # stream's cuBLAS workspace, so graphs that are replayed side by side must each be captured on their own.
    current = torch.cuda.current_stream()
    side = torch.cuda.Stream() if current == torch.cuda.default_stream() else current
    side.wait_stream(current)
    with torch.cuda.stream(side):
        run_eagerly(program)
    current.wait_stream(side)

    # One graph for each stretch between all-reduces, which stay outside.
    stretches: list[tuple[torch.cuda.CUDAGraph, Tensor | None]] = []
    memory, running = torch.cuda.graph_pool_handle(), program()
    while not stretches or stretches[-1][1] is not None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, stream=side, capture_error_mode="thread_local"):
            stretches.append((graph, next(running, None)))

    def replay() -> None:
        for graph, tensor in stretches:
            graph.replay()
            if tensor is not None:
                average(tensor)

    return replay
