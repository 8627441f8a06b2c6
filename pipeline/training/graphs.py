"""Running a program of updates, eagerly or as CUDA graphs.

A *program* is a generator that yields each tensor that the workers must average before it goes on.
With one worker it yields nothing, and so is captured as a single graph.
"""

from collections.abc import Callable, Generator, Iterator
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


def run_and_capture(program: Program) -> Callable[[], None]:
    """Run the program once, and return a function that replays it."""
    # Capture needs a run on a side stream first, so that lazy state such as Adam's exists.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run_eagerly(program)
    torch.cuda.current_stream().wait_stream(side)

    # One graph for each stretch between all-reduces, which stay outside.
    stretches: list[tuple[torch.cuda.CUDAGraph, Tensor | None]] = []
    memory, running = torch.cuda.graph_pool_handle(), program()
    while not stretches or stretches[-1][1] is not None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            stretches.append((graph, next(running, None)))

    def replay() -> None:
        for graph, tensor in stretches:
            graph.replay()
            if tensor is not None:
                average(tensor)

    return replay
