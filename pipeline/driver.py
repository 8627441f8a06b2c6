"""The commands that do work. Each imports only the part of the stack that it comes to need."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pipeline.config import Config
from pipeline.console import stage
from pipeline.data.summary import describe
from pipeline.errors import Blocked, PipelineError, interruptible, is_full_disk
from pipeline.operations.history import Entry
from pipeline.operations.lock import locked
from pipeline.operations.webhook import notify
from pipeline.stages.preprocess import Preparation
from pipeline.stages.setbacks import Result, blocked, failure, repairing

Stage = Literal["preprocess", "train", "evaluate", "promote"]


def run(config: Config, until: Stage = "promote") -> Result:
    result: Result = {}
    try:
        with locked(config.output) as confirm_lock:
            entry = Entry(config, until)
            try:
                with interruptible():
                    result = _run_locked(config, until, entry, confirm_lock)
            except BaseException as error:
                result = failure(error)
                raise
            finally:
                if result.get("outcome") != "unchanged":
                    entry.write(result)
    except BaseException as error:
        result = failure(error)
        if is_full_disk(error):
            raise PipelineError(result["reason"]) from None
        raise
    finally:
        if until == "promote":
            notify(config, result)
    return result


def _run_locked(config: Config, until: Stage, entry: Entry, confirm_lock: Callable[[], None]) -> Result:
    seconds = dict.fromkeys(("preprocess", "train", "evaluate"), 0.0)
    with Preparation(config, seconds) as data:
        if until != "preprocess":
            from pipeline import tracked

            return tracked.run(data, until, entry, confirm_lock)
        entry.write({"outcome": "running"})
        try:
            return {"dataset": describe(repairing(data.dataset)), "seconds": seconds}
        except Blocked as why:
            return blocked(why, seconds)


def collect(simulator: str, folder: Path, model: Path | None, episodes: int, seed: int, workers: int) -> Result:
    from pipeline.cluster.workers import Cluster
    from pipeline.rollouts import Rollouts
    from pipeline.stages import simulate

    with Cluster(workers, folder / "_ray") as cluster, stage("collect", {}):
        return simulate.collect(Rollouts(simulator, model, episodes, seed), folder.absolute(), cluster.map)
