"""Starting and ending the processes of an embedded Spark or Ray."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@contextmanager
def no_survivors() -> Iterator[dict[str, str]]:
    """Yields variables to start processes with. On leaving, ends every process that has inherited them.

    The process tree would not do, since it loses those whose parent has gone.
    """
    variable, mark = "POLICYLOOP_OWNER", uuid.uuid4().hex
    try:
        yield {variable: mark, "SPT_NOENV": "1"}  # Without this, renaming a Ray worker hides its variables.
    finally:
        with own_signals(signal.SIG_IGN):
            while survivors := [process for process in psutil.process_iter() if _has(process, variable, mark)]:
                for process in survivors:
                    with suppress(psutil.Error):
                        process.kill()
                time.sleep(0.02)  # Were it reaped here, its `Popen` would report that it ended well.


def has_child_with(variables: dict[str, str]) -> bool:
    return any(all(_has(child, *item) for item in variables.items()) for child in psutil.Process().children())


def _has(process: psutil.Process, variable: str, mark: str) -> bool:
    with suppress(psutil.Error):
        return process.pid != os.getpid() and process.environ().get(variable) == mark
    return False


@contextmanager
def own_signals(on_interrupt: signal.Handlers | None = None) -> Iterator[None]:
    """Undo the signal handlers that Spark and Ray install. Ray Train's answers Ctrl-C with exit status 0."""
    main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main}
    for number in handlers if on_interrupt else ():
        signal.signal(number, on_interrupt)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
