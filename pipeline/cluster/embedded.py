"""A Ray of our own, which talks to loopback only and ends with the run."""

import logging
import shutil
import site
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ray
from ray._private import ray_constants

from pipeline.processes import environment, no_survivors, own_signals
from pipeline.storage import Location, atomically

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextmanager
def embedded_ray(workers: int, logs: Location) -> Iterator[None]:
    # Not under `output`, nor a long TMPDIR: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as scratch:
        # With this file in its home, Ray's head does not ask cloud metadata addresses where it is running.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        settings = environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray then takes 127.0.0.1 for its address.
            RAY_USAGE_STATS_ENABLED="0",
            RAY_worker_niceness="0",  # By default, anything else on the machine would starve the workers.
            RAY_kill_idle_workers_interval_ms="0",  # They have imports that later tasks need.
            RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
            GLOO_SOCKET_IFNAME=_LOOPBACK,
            NCCL_SOCKET_IFNAME=_LOOPBACK,
            PYTHONUSERBASE=site.getuserbase(),
        )
        ray_constants.ENABLE_RAY_CLUSTER, was = False, ray_constants.ENABLE_RAY_CLUSTER  # Read at import.
        try:
            with no_survivors() as mark, settings:
                try:
                    with environment(HOME=scratch, **mark), own_signals(), warnings.catch_warnings(action="ignore"):
                        ray.init(
                            address="local",
                            num_cpus=max(workers, int(ray._private.utils.get_num_cpus())),
                            include_dashboard=False,
                            log_to_driver=False,
                            logging_level=logging.ERROR,
                            _temp_dir=scratch,
                        )
                    yield
                finally:
                    ray.shutdown()
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was
            with suppress(OSError), atomically(logs) as draft:  # On a full disk, the run's own error matters more.
                shutil.copytree(Path(scratch, "session_latest", "logs"), draft)
