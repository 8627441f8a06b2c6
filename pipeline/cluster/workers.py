"""Running work on Ray, or in this process if there are no workers."""

import logging
import math
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import ray
import torch
from ray import cloudpickle

from pipeline.cluster.embedded import embedded_ray
from pipeline.cluster.existing import address_of, capacity, check_shared, existing_ray, has_several_nodes
from pipeline.config import Config
from pipeline.config.operations import Cluster as Settings
from pipeline.config.section import seconds
from pipeline.console import console
from pipeline.errors import PipelineError, is_full_disk, require
from pipeline.processes import environment, own_signals
from pipeline.storage import Location

Device = Literal["auto", "cpu", "cuda"]
_START_SECONDS = 60  # The longest that Ray Train waits for workers, at each try.
_RESTARTING = "A worker failed. Starting again, from the last checkpoint."
_task: Any = ray.remote(lambda work: work())


class Cluster(ExitStack):
    """The Ray that this process is connected to; or else the config's, or an embedded one, when first needed."""

    def __init__(self, workers: int, logs: Location, config: Config | None = None) -> None:
        super().__init__()
        self.workers, self.logs, self.config = workers, logs, config
        self.settings = config.cluster if config else Settings()
        self.address = address_of(config) if config and workers else None
        # Not through Ray's runtime_env, which it logs and shows on its dashboard.
        self._variables = self.settings.forwarded()
        self._embedded = False

    def connect(self) -> None:
        """Raises if the config cannot work there."""
        if not self.workers:
            return
        if not ray.is_initialized() and self.address and self.config:
            self.enter_context(existing_ray(self.address, self.config))
        elif not ray.is_initialized():
            self.enter_context(embedded_ray(self.workers, self.logs))
            self._embedded = True
        if self.config:
            check_shared(self.config)
        if self._alone:
            self._variables["HOME"] = str(Path.home())  # An embedded Ray starts with another one.

    def prepare(self) -> None:
        """Refuse what cannot work before anything is preprocessed."""
        self.connect()
        if self.config and self.config.train.candidates != []:
            self.uses_gpu(self.config.train.device)

    @property
    def _alone(self) -> bool:
        return not self.address and not has_several_nodes()

    def uses_gpu(self, device: Device) -> bool:
        """Raises if the workers can never be placed, since Ray would wait for them."""
        if not self.workers:
            require(device != "cuda" or torch.cuda.is_available(), "train.device is cuda, but torch finds no GPU.")
            return device != "cpu" and torch.cuda.is_available()
        self.connect()
        gpu = device == "cuda" or (device == "auto" and capacity("GPU") > 0)
        for resource, each in {"GPU": int(gpu), "CPU": self.settings.cpus_per_worker}.items():
            remedy = {"GPU": ", or set train.device: cpu", "CPU": " or cluster.cpus_per_worker" * (each > 1)}[resource]
            require(
                self.workers * each <= capacity(resource),
                f"train.workers is {self.workers}, each with {each} {resource}, but Ray can have "
                f"{capacity(resource)}. Lower train.workers{remedy}.",
            )
        return gpu

    def train(self, work: Callable[[torch.device], None], device: Device) -> None:
        """Run `work` on each worker, within one process group. It is run again if one is lost, so it must resume."""
        gpu = self.uses_gpu(device)
        if not self.workers:
            return work(torch.device("cuda" if gpu else "cpu"))
        if self._embedded and self.workers == 1:
            return self._train_alone(partial(work, torch.device("cuda" if gpu else "cpu")), gpu)
        from ray.train import ControllerError, WorkerGroupError  # Seconds to import, which evaluation is spared.

        for restarts in range(self.settings.restarts + 1):
            try:
                return self._fit(work, gpu)
            except WorkerGroupError as error:
                for cause in error.worker_failures.values():
                    if isinstance(cause, PipelineError) or is_full_disk(cause):
                        raise cause from None
                if restarts == self.settings.restarts:
                    raise
                console.print(_RESTARTING)
            except ray.exceptions.ActorDiedError:  # Ray may start the controller by way of a node that has just died.
                if restarts == self.settings.restarts:
                    raise
            except ControllerError as error:
                if "WorkerGroupStartup" not in type(error.controller_failure).__name__:
                    raise
                raise PipelineError(
                    f"Ray did not place {self.workers} workers within cluster.wait ({self.settings.wait}). "
                    "Once it has room, the same command resumes."
                ) from None

    def _train_alone(self, work: Callable[[], None], gpu: bool) -> None:
        """One worker needs no group, so it is spared the ten seconds that Ray Train takes to start one."""
        task = _task.options(name="train", num_gpus=int(gpu), max_retries=0)
        for restarts in range(self.settings.restarts + 1):
            try:
                _results([task.remote(self._packed(partial(_with_threads, capacity("CPU"), work)))])
                return
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
                if restarts == self.settings.restarts:
                    raise
                console.print(_RESTARTING)

    def _fit(self, work: Callable[[torch.device], None], gpu: bool) -> None:
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        from ray.train.v2.api.config import FailureConfig

        from pipeline.cluster.rendezvous import OneMachine

        cpus, wait = self.settings.cpus_per_worker, seconds(self.settings.wait)
        threads = max(cpus, capacity("CPU") // self.workers) if self._alone else cpus
        tries = math.ceil(wait / _START_SECONDS)
        tuning = environment(
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.25",
            RAY_TRAIN_METRICS_ENABLED="0",
            RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S=str(wait / tries),
        )
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        # Only Ray Train's controller, which is on this node, uses its storage: checkpoints are ours.
        with tempfile.TemporaryDirectory() as storage, own_signals(), tuning, warnings.catch_warnings(action="ignore"):
            TorchTrainer(
                self._packed(partial(_with_threads, threads, partial(_on_own_device, work))),
                torch_config=OneMachine(store=f"{storage}/rendezvous") if self._alone else None,
                scaling_config=ScalingConfig(
                    num_workers=self.workers,
                    use_gpu=gpu,
                    resources_per_worker={"CPU": cpus} | ({"GPU": 1} if gpu else {}),
                ),
                run_config=RunConfig(
                    name=uuid.uuid4().hex,
                    storage_path=storage,
                    failure_config=FailureConfig(controller_failure_limit=tries - 1),
                ),
            ).fit()

    def warm_up(self, modules: Sequence[str], processes: int) -> None:
        """Have idle processes import what they will need, while Spark starts."""
        if self.workers and self._alone:
            for _ in range(processes):
                _task.options(num_cpus=0).remote(lambda: [import_module(name).__name__ for name in modules])

    def map(self, work: Callable[[int], Any], items: Iterable[int]) -> list[Any]:
        """Ray runs a task again if its worker is lost."""
        if not self.workers:
            return list(map(work, items))
        self.connect()
        return _results([_task.remote(self._packed(partial(work, item))) for item in items])

    def _packed(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Unpickling may read from storage, so it must wait until the worker has the variables."""
        return partial(_unpack, self._variables, cloudpickle.dumps(work))


def _unpack(variables: dict[str, str], work: bytes) -> Any:
    os.environ.update(variables)
    return cloudpickle.loads(work)()


def _results(tasks: list[Any]) -> list[Any]:
    try:
        return list(ray.get(tasks))
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, PipelineError) or is_full_disk(error.cause) else error) from None


def _with_threads(threads: int, work: Callable[[], None]) -> None:
    torch.set_num_threads(threads)
    work()


def _on_own_device(work: Callable[[torch.device], None]) -> None:
    from ray.train.torch import get_device

    work(get_device())
