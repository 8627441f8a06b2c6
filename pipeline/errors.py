"""Failures that users can act on. They are shown as one message; anything else keeps its traceback."""

import difflib
from collections.abc import Iterable


class PipelineError(Exception):
    exit_status = 1


class InputError(PipelineError, ValueError):
    """The config, the logs, a request or the machine's set-up is wrong."""

    exit_status = 2


def require(holds: bool, message: str) -> None:
    if not holds:
        raise InputError(message)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"There are: {', '.join(map(repr, names[:20]))}{', ...' * (len(names) > 20)}."
