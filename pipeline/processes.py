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
        with own_signals(signal.SIG_IGN):
            while survivors := [process for process in psutil.process_iter() if _has(process, variable, mark)]:
                for process in survivors:
                    with suppress(psutil.Error):
                        process.kill()
                psutil.wait_procs(survivors, timeout=0.2)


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
