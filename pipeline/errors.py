"""Failures that users can act on. They are shown as one message; anything else keeps its traceback."""

import difflib
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class PipelineError(Exception):
    exit_status = 1


class InputError(PipelineError, ValueError):
    """The config, the logs, a request or the machine's set-up is wrong."""

    exit_status = 2


class Blocked(PipelineError):
    """The logs are missing, stale or shifted, so nothing should be learned from them."""

    exit_status = 3


class Damaged(PipelineError):
    """Something that this package stored is no longer whole. The driver makes it again."""


def require(holds: bool, message: str) -> None:
    if not holds:
        raise InputError(message)


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C stays Ctrl-C, even if a library then fails to tidy up and raises something else."""
    try:
        yield
    except Exception as error:
        earlier = error.__context__
        while earlier and not isinstance(earlier, KeyboardInterrupt):
            earlier = earlier.__context__
        if earlier:
            raise KeyboardInterrupt from None
        raise


def is_full_disk(error: BaseException) -> bool:
    """By its words, since Spark, SQLite and Ray each wrap the system's error in their own."""
    return any(sign in str(error) for sign in ("No space left on device", "Disk quota exceeded", "disk is full"))


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"There are: {', '.join(map(repr, names[:20]))}{', ...' * (len(names) > 20)}."


def imported(name: str) -> Any:
    """What a setting names as "module:attribute"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {name!r}: {error}. Its module must be installed, or on PYTHONPATH.") from None
