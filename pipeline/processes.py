"""Starting and ending the processes of an embedded Spark or Ray."""

import os
import signal
import threading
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
def no_survivors(label: str) -> Iterator[None]:
    """On leaving, end every process that was started inside.

    They are known by an inherited variable, since the process tree loses those whose parent has gone.
    """
    variable, mark = f"POLICYLOOP_{label}_OWNER", str(os.getpid())
    try:
        with environment(**{variable: mark}):
            yield
    finally:
        with _uninterrupted():
            while survivors := [
                process for process in psutil.process_iter() if _has(process, variable, mark)
            ]:
                for process in survivors:
                    with suppress(psutil.Error):
                        process.kill()
                psutil.wait_procs(survivors, timeout=0.2)


def _has(process: psutil.Process, variable: str, mark: str) -> bool:
    with suppress(psutil.Error):
        return process.pid != os.getpid() and process.environ().get(variable) == mark
    return False


@contextmanager
def _uninterrupted() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
