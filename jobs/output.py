"""How a command ends: its result, or one message, and an exit status."""

import gc
import json
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from pipeline.errors import Blocked, PipelineError, interruptible
from pipeline.secrets import redact


@contextmanager
def one_message() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop cleans up as Ctrl-C does.
    try:
        with interruptible():
            yield
    except PipelineError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        print("interrupted: the same command resumes from here", file=sys.stderr)
        sys.exit(130)
    except Exception:
        sys.exit(redact(traceback.format_exc()))


def exit_status(result: dict[str, Any]) -> int:
    return Blocked.exit_status if result.get("outcome") == "blocked" else 0


def show(produce: Callable[[], dict[str, Any]], as_json: bool) -> None:
    with one_message(), redirect_stdout(sys.stderr):
        result = produce()
    gc.freeze()  # Python would spend a second of its exit collecting the libraries' objects.
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        from pipeline.report.summary import print_summary

        print_summary(result)
    if status := exit_status(result):
        print(f"blocked: {result['reason']}", file=sys.stderr)
        sys.exit(status)
