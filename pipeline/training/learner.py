"""The one learner: optimisers, gradient averaging, target updates and graph capture, for any algorithm."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.algorithms.base import Algorithm, Settings
from pipeline.core.transitions import Discounting
from pipeline.errors import PipelineError
from pipeline.schema import Batch, Problem
from pipeline.training.graphs import average, run_and_capture, run_eagerly
from pipeline.training.pool import Pool

CHUNK = 10  # Steps that share one draw of indices, one learning rate and one CUDA graph.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    batch_size: int  # Per worker.
    discounting: Discounting
    seed: int = 0


def build(algorithm: Callable[..., Algorithm], settings: Settings, problem: Problem, seed: int) -> Algorithm:
    """The same initial weights on every worker."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return algorithm(settings, problem)


class Learner:
    """With `parallel`, every process of the default group must make the same calls."""

    def __init__(
        self,
        algorithm: Algorithm,
        schedule: Schedule,
        device: torch.device,
        *,
        parallel: bool = False,
        capture: bool = True,
    ) -> None:
        self.algorithm, self.schedule, self.parallel = algorithm.to(device).train(), schedule, parallel
        self.capture = capture and device.type == "cuda"
        self.step = 0
        self.learning_rate = torch.tensor(algorithm.settings.learning_rate, device=device)
        self.optimizers = [
            torch.optim.AdamW(
                phase.trains.parameters(),
                self.learning_rate,
                weight_decay=algorithm.settings.weight_decay,
                fused=True,
                capturable=device.type == "cuda",
            )
            for phase in algorithm.phases
        ]
        self._following = [
            (_floats(target.network), _floats(target.follows), target.rate) for target in algorithm.targets
        ]
        self._random = torch.Generator(device)
        self._index = torch.empty(CHUNK, schedule.batch_size, dtype=torch.long, device=device)
        self._noise = torch.empty(CHUNK, schedule.batch_size, algorithm.noise_width, device=device)
        self._loss_sums, self._summed = torch.zeros(len(algorithm.phases), device=device), 0
        self._replay: Callable[[], None] | None = None
        self._pool: Pool | None = None

    def use(self, pool: Pool | None) -> None:
        self._pool, self._replay = pool, None  # A graph holds the addresses of the pool that it captured.

    def advance(self, until: int) -> None:
        """Train to step `until`, or to the end of its chunk. Nothing here waits for the device."""
        while self.step < min(until, self.schedule.steps):
            count = min(CHUNK, self.schedule.steps - self.step)
            self._prepare_chunk()
            program = partial(self._chunk, count)
            if not self.capture or count < CHUNK:
                run_eagerly(program)
            elif self._replay:
                self._replay()
            else:
                self._replay = run_and_capture(program)
            self.step += count
            self._summed += count

    def update(self, batch: Batch) -> Iterator[Tensor]:
        """One step, as a program (see `graphs`)."""
        losses = []
        for phase, optimizer in zip(self.algorithm.phases, self.optimizers, strict=True):
            parameters = optimizer.param_groups[0]["params"]
            loss = phase.loss(batch)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            if self.parallel:
                flat = torch.cat([gradient.flatten() for gradient in gradients])
                yield flat
                gradients = flat.split([parameter.numel() for parameter in parameters])
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.contiguous().view_as(parameter)
            optimizer.step()
            losses.append(loss.detach())
        self._loss_sums += torch.stack(losses)
        for tensors, followed, rate in self._following:
            torch._foreach_lerp_(tensors, followed, rate)

    def take_losses(self) -> dict[str, float]:
        """Each phase's mean loss since the last call. All workers see the same values, so fail together."""
        means = self._loss_sums / max(1, self._summed)
        self._loss_sums.zero_()
        self._summed = 0
        if self.parallel:
            average(means)
        losses = {phase.name: loss for phase, loss in zip(self.algorithm.phases, means.tolist(), strict=True)}
        for name, loss in losses.items():
            if not math.isfinite(loss):
                raise PipelineError(
                    f"the {name} loss is not finite ({loss}) by step {self.step:,}. "
                    "Lower learning_rate, or look for huge values in a passthrough feature."
                )
        return losses

    @torch.no_grad()
    def losses_on(self, pool: Pool, rows: int = 2048) -> dict[str, float]:
        """Each phase's loss on evenly spread transitions of another pool. It changes nothing."""
        index = torch.linspace(0, len(pool) - 1, min(rows, len(pool)), device=pool.device).long()[None]
        noise = self._noise.new_empty(*index.shape, self.algorithm.noise_width)
        noise.normal_(generator=self._random.manual_seed(0))
        (batch,) = pool.batches(index, noise, self.schedule.discounting)
        return {phase.name: float(phase.loss(batch)) for phase in self.algorithm.phases}

    def _prepare_chunk(self) -> None:
        """Everything that varies between chunks, written in place and as a function of the step alone."""
        assert self._pool is not None
        entropy = [self.schedule.seed, dist.get_rank() if self.parallel else 0, self.step]
        self._random.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]))
        self._index.random_(len(self._pool), generator=self._random)
        self._noise.normal_(generator=self._random)
        remaining = (1 + math.cos(math.pi * self.step / self.schedule.steps)) / 2
        self.learning_rate.fill_(self.algorithm.settings.learning_rate * remaining)

    def _chunk(self, count: int) -> Iterator[Tensor]:
        assert self._pool is not None
        for batch in self._pool.batches(self._index[:count], self._noise[:count], self.schedule.discounting):
            yield from self.update(batch)


def _floats(network: torch.nn.Module) -> list[Tensor]:
    """Parameters and running statistics, detached."""
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
