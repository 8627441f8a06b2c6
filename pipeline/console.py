"""Progress, on standard error."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def stage(name: str, seconds: dict[str, float], bars: Mapping[str, int] = {}) -> Iterator[Callable[[str, int], None]]:
    """Adds the block's duration to `seconds[name]`. Yields a function that moves one of `bars`."""
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    if not console.is_terminal:
        console.print(f"{name} ...")
    started = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(name, total=None)
        tasks = {label: progress.add_task(f"  {label}", total=total) for label, total in bars.items()}
        yield lambda label, done: progress.update(tasks[label], completed=done)
    seconds[name] = seconds.get(name, 0.0) + round(time.monotonic() - started, 2)
    console.print(f"{name} took {seconds[name]:.1f} s")
