"""The commands by which a person watches and overrules the nightly runs."""

from typing import Any

from pipeline.config import Config
from pipeline.operations.history import recent_runs
from pipeline.operations.lock import locked
from pipeline.stages.champion import last_seen
from pipeline.stages.standing import delivered
from pipeline.tracking.registry import Registry, named
from pipeline.tracking.store import Store, Unavailable

Result = dict[str, Any]


def approve(config: Config, version: int) -> Result:
    with locked(config.output), Store(config).session() as store:
        return {"champion": named(Registry(store).approve(version))}


def rollback(config: Config) -> Result:
    """It takes no lock, since it cannot wait for a run. That run then refuses to promote."""
    with Store(config).session() as store:
        deposed, champion = Registry(store).roll_back()
        return {"champion": named(champion), "rolled_back": named(deposed)}


def status(config: Config) -> Result:
    store, runs = Store(config), recent_runs(config.output)
    try:
        with store.session():
            registry = Registry(store)
            champion, challenger, past = registry.champion(), registry.challenger(), delivered(registry)
    except Unavailable as outage:  # That may be just what `runs` has to tell.
        champion, challenger, past = last_seen(store, outage), None, []
    return {"champion": named(champion), "challenger": named(challenger), "delivered": past, "runs": runs}
