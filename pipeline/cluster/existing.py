"""A Ray cluster that someone else runs: reaching it, sending it our code, and what it can do."""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray._private.state import state

from pipeline.config import Config
from pipeline.errors import InputError, require
from pipeline.processes import environment, own_signals


def address_of(config: Config) -> str | None:
    """Where a run finds Ray. A dashboard's URL in the environment is for `submit`, not for this."""
    ambient = os.environ.get("RAY_ADDRESS", "")
    address = config.cluster.ray or ("" if ambient.startswith("http") else ambient)
    require(
        "://" not in address,
        f"a run must start on a node of the Ray cluster, and {address} is reached from outside. "
        "Use `policyloop submit`, or set cluster.ray to the head's host:port or to auto.",
    )
    return None if address in ("", "local") else address


def check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address == "auto" or "://" in address:
        return
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 6379), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach Ray at {address}: {error}. Check cluster.ray.") from None


@contextmanager
def existing_ray(address: str, config: Config) -> Iterator[None]:
    check_reachable(address)
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ  # Its workers already have its code.
    try:
        # A .gitignore above an installed package, as in a virtual environment, would leave all of it out.
        with own_signals(), environment(RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"), warnings.catch_warnings(action="ignore"):
            ray.init(
                address,
                runtime_env=None if in_job else shipping(config),
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def shipping(config: Config, *more: Path) -> dict[str, list[str]]:
    """A runtime environment. Not a `working_dir`: each node that shares a disk would delete it and unpack it again."""
    return {"py_modules": [*map(str, (*_own_code(config), *more))], "excludes": ["__pycache__"]}


def _own_code(config: Config) -> list[Path]:
    """This package, and the modules that the config names unless they are installed, as nodes are expected to have."""
    train = config.train
    names = [c.algorithm for c in train.candidates or ()]
    names += filter(None, (config.evaluate.simulator, train.online.simulator if train.online else None))
    modules = {name.partition(":")[0].partition(".")[0] for name in names if ":" in name} - {"pipeline"}
    found = [spec for spec in map(find_spec, sorted(modules)) if spec]
    places = [Path(next(iter(spec.submodule_search_locations or ()), str(spec.origin))) for spec in found]
    return [Path(__file__).parents[1], *(place for place in places if not place.is_relative_to(sys.prefix))]


def capacity(resource: str) -> int:
    """The most that the cluster can have, once it has scaled up."""
    scaled = (state.get_max_resources_from_cluster_config() or {}).get(resource, 0)
    return int(max(scaled, ray.cluster_resources().get(resource, 0)))


def has_several_nodes() -> bool:
    alive = sum(node["Alive"] for node in ray.nodes())
    return alive > 1 or capacity("CPU") > ray.cluster_resources().get("CPU", 0)


def check_shared(config: Config) -> None:
    if config.cluster.shared_paths or not has_several_nodes():
        return
    for setting, paths in config.places.items():
        for path in paths:
            require(
                "://" in path,
                f"{setting} is the local path {path}, which the other nodes of this Ray cluster cannot see. Give a "
                "URL such as s3://bucket/folder, or set cluster.shared_paths: true if every node mounts that path.",
            )
