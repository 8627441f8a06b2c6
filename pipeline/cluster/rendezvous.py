"""Workers on one machine meet through a file. Torch's usual rendezvous listens on every interface."""

from dataclasses import dataclass
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend


@dataclass
class OneMachine(TorchConfig):
    store: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileRendezvous


class _FileRendezvous(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        group = (backend_config.backend, backend_config.store, size)
        ray.get([worker_group.execute_single_async(rank, _join, *group, rank) for rank in range(size)])


def _join(backend: str, store: str, size: int, rank: int) -> None:
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
