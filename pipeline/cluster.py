"""The only home of Ray: a group of training workers, and tasks for evaluation."""

import logging
import os
import shutil
import site
import sys
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import ray
import ray.train
import torch
import torch.distributed as dist
from ray._private import ray_constants
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend

from pipeline.errors import PipelineError, require
from pipeline.processes import environment, no_survivors, own_signals
from pipeline.storage import remove

Device = Literal["auto", "cpu", "cuda"]
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Cluster(ExitStack):
    """The Ray that this process is connected to, or else an embedded one, started when first needed."""

    def __init__(self, workers: int, logs: Path) -> None:
        super().__init__()
        self.workers, self.logs = workers, logs
        self._home = str(Path.home())

    def train(self, work: Callable[[torch.device], None], device: Device) -> None:
        """Run `work` on each worker, within one process group; or here, if there are none."""
        if not self.workers:
            require(device != "cuda" or torch.cuda.is_available(), "train.device is cuda, but torch finds no GPU.")
            return work(torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"))
        self._connect()
        available = ray.cluster_resources()
        gpus, cpus = int(available.get("GPU", 0)), int(available.get("CPU", 0))
        use_gpu = device == "cuda" or (device == "auto" and gpus > 0)
        # Ray would wait for ever for workers that cannot be placed.
        require(
            self.workers <= (gpus if use_gpu else cpus),
            f"train.workers is {self.workers}, each with a {'GPU' if use_gpu else 'CPU'}, but Ray has "
            f"{gpus if use_gpu else cpus}. Lower train.workers{', or set train.device: cpu' * use_gpu}.",
        )
        alone = len(ray.nodes()) == 1
        name, threads = uuid.uuid4().hex, max(1, cpus // self.workers) if alone else 1
        with tempfile.TemporaryDirectory() as storage, own_signals():
            trainer = TorchTrainer(
                partial(_as_user, self._home, partial(_train, work, threads)),
                torch_config=_OneMachine(store=f"{storage}/rendezvous") if alone else None,
                scaling_config=ray.train.ScalingConfig(num_workers=self.workers, use_gpu=use_gpu),
                run_config=ray.train.RunConfig(name=name, storage_path=storage),
            )
            try:
                trainer.fit()
            except ray.train.WorkerGroupError as error:
                raise next((e for e in error.worker_failures.values() if isinstance(e, PipelineError)), error) from None

    def map(self, work: Callable[[int], Any], items: Iterable[int]) -> list[Any]:
        if not self.workers:
            return list(map(work, items))
        self._connect()
        task = ray.remote(_call)
        try:
            return list(ray.get([task.remote(partial(_as_user, self._home, partial(work, item))) for item in items]))
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, PipelineError) else error) from None

    def _connect(self) -> None:
        if not ray.is_initialized():
            self.enter_context(embedded_ray(self.workers, self.logs))


@contextmanager
def embedded_ray(workers: int, logs: Path) -> Iterator[None]:
    # Not under `output`, nor a long TMPDIR: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as scratch:
        # With this file in its home, Ray's head does not ask cloud metadata addresses where it is running.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        settings = environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray then takes 127.0.0.1 for its address.
            RAY_USAGE_STATS_ENABLED="0",
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.25",
            RAY_worker_niceness="0",  # By default, anything else on the machine would starve the workers.
            RAY_TRAIN_METRICS_ENABLED="0",
            RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
            GLOO_SOCKET_IFNAME=_LOOPBACK,
            NCCL_SOCKET_IFNAME=_LOOPBACK,
            PYTHONUSERBASE=site.getuserbase(),
        )
        ray_constants.ENABLE_RAY_CLUSTER, was = False, ray_constants.ENABLE_RAY_CLUSTER  # Read at import.
        try:
            with no_survivors() as mark, settings, warnings.catch_warnings(action="ignore"):
                try:
                    with environment(HOME=scratch, **mark), own_signals():
                        ray.init(
                            address="local",
                            num_cpus=max(workers, int(ray._private.utils.get_num_cpus())),
                            include_dashboard=False,
                            log_to_driver=False,
                            logging_level=logging.ERROR,
                            _temp_dir=scratch,
                        )
                    logging.getLogger("ray.train").setLevel(logging.ERROR)
                    yield
                finally:
                    ray.shutdown()
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was
            if (written := Path(scratch, "session_latest", "logs")).exists():
                remove(logs)
                shutil.copytree(written, logs)


def _call(work: Callable[[], Any]) -> Any:
    return work()


def _as_user(home: str, work: Callable[[], Any]) -> Any:
    os.environ["HOME"] = home  # An embedded Ray starts with another one.
    return work()


def _train(work: Callable[[torch.device], None], threads: int) -> None:
    torch.set_num_threads(threads)
    work(get_device())


@dataclass
class _OneMachine(TorchConfig):
    """Workers meet through a file. Torch's usual rendezvous listens on every interface."""

    store: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileRendezvous


class _FileRendezvous(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        join = partial(_join, backend_config.backend, backend_config.store, size)
        ray.get([worker_group.execute_single_async(rank, _call, partial(join, rank)) for rank in range(size)])


def _join(backend: str, store: str, size: int, rank: int) -> None:
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
