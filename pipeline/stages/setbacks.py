"""What a run does when it is blocked, fails, or finds its own work damaged."""

from collections.abc import Callable
from typing import Any, TypeVar

from pipeline.console import console
from pipeline.errors import Blocked, Damaged, PipelineError, is_full_disk
from pipeline.secrets import redact

Result = dict[str, Any]
T = TypeVar("T")
_MOST_REPAIRS = 5


def blocked(why: Blocked, seconds: dict[str, float]) -> Result:
    result = dict.fromkeys(("dataset", "tracking_uri", "run_id", "report", "logged", "chosen", "champion"))
    return result | {
        "outcome": "blocked",
        "reason": redact(str(why)),
        "promoted": False,
        "policies": [],
        "seconds": seconds,
    }


def failure(error: BaseException) -> Result:
    if isinstance(error, KeyboardInterrupt):
        return {"outcome": "interrupted", "reason": "The same command resumes it."}
    if is_full_disk(error):
        reason = "a disk is full: that of the output, or of TMPDIR. Make room, and the same command resumes."
    else:
        reason = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
    return {"outcome": "failed", "reason": redact(reason)[:1000]}


def repairing(work: Callable[[], T]) -> T:
    """What is found damaged is no longer taken for stored, so the same work makes it again."""
    for _ in range(_MOST_REPAIRS):
        try:
            return work()
        except Damaged as error:
            console.print(f"warning: {str(error).partition(' Run again')[0]} Making it again.")
    return work()
