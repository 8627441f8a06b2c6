"""What became of the latest runs on an output. It is kept there, since a failure may never reach MLflow."""

import datetime
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pipeline.config import Config
from pipeline.storage import Location, read_record, write_json

_KEPT = 100


def recent_runs(output: Location) -> list[dict[str, Any]]:
    """The newest first."""
    return list((read_record(output / "history.json") or {}).get("runs", ()))


class Entry:
    """Only the holder of the lock makes one."""

    def __init__(self, config: Config, stage: str) -> None:
        self.output = config.output
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.known = {"started": started, "date": config.date and str(config.date), "stage": stage}
        self.earlier = [
            run | {"outcome": "killed", "reason": "It ended without a word."} if run["outcome"] == "running" else run
            for run in recent_runs(config.output)
        ]

    def write(self, result: Mapping[str, Any]) -> None:
        entry = {**self.known, **{key: result.get(key) for key in ("reason", "run_id", "report")}}
        entry["outcome"] = result.get("outcome") or "done"
        with suppress(OSError):  # On a full disk, the run's own error matters more.
            write_json(self.output / "history.json", {"runs": [entry, *self.earlier][:_KEPT]})
