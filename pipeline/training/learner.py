"""The one learner: optimisers, gradient averaging, target updates and graph capture, for any algorithm."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.algorithms.base import Algorithm, Phase, Settings
from pipeline.core.transitions import Discounting
from pipeline.errors import PipelineError, require
from pipeline.schema import Problem
from pipeline.training.adam import AdamW
from pipeline.training.graphs import alone, average, run_and_capture, run_eagerly
from pipeline.training.pool import Pool
from pipeline.training.samplers import Sampler, sampler_for
from pipeline.training.tape import CAN_REPLAY, Tape

CHUNK = 10  # Steps that share one draw of indices, one learning rate and one CUDA graph.
_FIRST_LOOK_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    batch_size: int  # Per worker: transitions, windows or episodes.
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
        self.algorithm, self.schedule, self.device = algorithm.to(device).train(), schedule, device
        self.parallel, self.step = parallel, 0
        # A phase that splits its batch may take thousands of steps in a chunk: too many for a graph.
        capture = capture and not any(phase.split for phase in algorithm.phases)
        self.capture = capture and device.type == "cuda"
        # CUDA refuses a loss that reads a value. A tape would not notice.
        self._taped = capture and device.type == "cpu" and CAN_REPLAY and algorithm.is_built_in
        self._paces = torch.tensor([phase.pace for phase in algorithm.phases], dtype=torch.float32, device=device)
        self.learning_rates = self._paces * algorithm.settings.learning_rate
        self.optimizers = [
            AdamW(phase.trains.parameters(), rate, algorithm.settings.weight_decay)
            for phase, rate in zip(algorithm.phases, self.learning_rates, strict=True)
        ]
        trained = {parameter for phase in algorithm.phases for parameter in phase.trains.parameters()}
        self._bystanders = {phase.name: [*trained - {*phase.trains.parameters()}] for phase in algorithm.phases}
        self._following = [(target, _floats(target.network), _floats(target.follows)) for target in algorithm.targets]
        self._timings = [phase.when for phase in algorithm.phases] + [target.when for target in algorithm.targets]
        self._random, self._one = torch.Generator(device), torch.ones((), device=device)
        self._sums: dict[str, tuple[list[str], Tensor]] = {}  # By phase: its terms, and their sums then their count.
        self.use(None)

    def use(self, pool: Pool | None) -> None:
        self._sampler: Sampler | None = None
        self._replays: dict[tuple[bool, ...], Callable[[], None]] = {}  # A graph holds its pool's addresses.
        self._tapes: dict[tuple[bool, ...], Tape] = {}
        if pool is not None:
            self._sampler = sampler_for(self.algorithm, pool, self.schedule.discounting)
            require(self._sampler.size > 0, "a worker's share of the logs holds no finished episode to learn from.")
            folds = self.algorithm.folds
            self._fold = torch.arange(folds, device=self.device).repeat_interleave(
                -(-self.schedule.batch_size // folds)
            )
            self._index = self._fold.repeat(CHUNK, 1)
            self._noise = self._noise_for(self._index, self._sampler)
            if not self.step and type(self.algorithm).look_at is not Algorithm.look_at:
                self.algorithm.look_at(self._spread(self._sampler, _FIRST_LOOK_BYTES // pool.observation_bytes))
                for buffer in self.algorithm.buffers() if self.parallel else ():
                    dist.broadcast(buffer, 0)
            self._sampler.notes = self._notes_on(pool)

    def advance(self, until: int) -> None:
        """Train to step `until`, or to the end of its chunk. Nothing here waits for the device."""
        while self.step < min(until, self.schedule.steps):
            steps = range(self.step, min(self.step + CHUNK, self.schedule.steps))
            self._prepare_chunk()
            program = partial(self._chunk, steps)
            if self._taped:
                self._play(steps)
            elif not self.capture:
                run_eagerly(program)
            elif (pattern := self._pattern(steps)) in self._replays:
                self._replays[pattern]()
            else:
                self._replays[pattern] = run_and_capture(program)
            self.step = steps.stop

    def update(self, batch: Any, step: int) -> Iterator[Tensor]:
        """One step, as a program (see `graphs`)."""
        for phase, optimizer in zip(self.algorithm.phases, self.optimizers, strict=True):
            if phase.when(step):
                for piece in _pieces(phase, batch):
                    yield from self._descend(phase, optimizer, piece)
            for target, tensors, followed in self._following:
                if (target.after or self.algorithm.phases[-1].name) == phase.name and target.when(step):
                    torch._foreach_lerp_(tensors, followed, target.rate)

    def take_losses(self) -> dict[str, float]:
        """The mean of each term since the last call. All workers see the same values, so they fail together."""
        means: dict[str, float] = {}
        for names, sums in self._sums.values():
            if self.parallel:
                average(sums)
            *totals, count = sums.tolist()
            means |= {name: total / count for name, total in zip(names, totals, strict=True) if count}
            sums.zero_()
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise PipelineError(
                    f"the {name} loss is not finite ({mean}) by step {self.step:,}. "
                    "Lower learning_rate, or look for huge values in a passthrough feature."
                )
        return means

    def probe(self, pool: Pool, size: int) -> Any:
        """An evenly spread batch from another pool, for `losses_on`; or None if it has nothing to sample."""
        sampler = sampler_for(self.algorithm, pool, self.schedule.discounting)
        sampler.notes = self._notes_on(pool)
        return self._spread(sampler, size) if sampler.size else None

    @torch.no_grad()
    def losses_on(self, batch: Any) -> dict[str, float]:
        """Each phase's loss. It changes nothing."""
        return {
            phase.name: fmean(float(alone(terms_of(phase, piece))["loss"]) for piece in _pieces(phase, batch))
            for phase in self.algorithm.phases
        }

    def _notes_on(self, pool: Pool) -> Tensor | None:
        notes = (self.algorithm.note(seen) for _, seen in pool.blocks(np.arange(len(pool.rows))))
        first = next(notes)
        return None if first is None else torch.cat([first, *cast(Iterator[Tensor], notes)])

    def _spread(self, sampler: Sampler, size: int) -> Any:
        size = -(-max(1, min(size, sampler.size)) // self.algorithm.folds) * self.algorithm.folds
        index = torch.linspace(0, sampler.size - 1, size, dtype=torch.float64, device=self.device).long()[None]
        noise = self._noise_for(index, sampler).normal_(generator=self._random.manual_seed(0))
        return next(sampler.batches(index, noise))

    def _descend(self, phase: Phase, optimizer: AdamW, batch: Any) -> Iterator[Tensor]:
        with _frozen(self._bystanders[phase.name]):
            terms = (yield from terms_of(phase, batch)) if self.parallel else alone(terms_of(phase, batch))
        parameters = optimizer.parameters
        gradients = torch.autograd.grad(terms["loss"], parameters, self._one, materialize_grads=True)
        if self.parallel:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            yield flat
            gradients = flat.split([parameter.numel() for parameter in parameters])
        optimizer.step(gradients)

        if phase.name not in self._sums:
            names = [phase.name if term == "loss" else f"{phase.name}/{term}" for term in terms]
            self._sums[phase.name] = names, torch.zeros(len(terms) + 1, device=self.device)
        self._sums[phase.name][1].add_(torch.stack([*(term.detach() for term in terms.values()), self._one]))

    def _noise_for(self, index: Tensor, sampler: Sampler) -> Tensor:
        return torch.empty(*index.shape, *sampler.noise_shape, self.algorithm.noise_width, device=self.device)

    def _prepare_chunk(self) -> None:
        """Everything that varies between chunks, written in place and as a function of the step alone."""
        assert self._sampler
        entropy = [self.schedule.seed, dist.get_rank() if self.parallel else 0, self.step]
        self._random.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]))
        size, folds = self._sampler.size, self.algorithm.folds
        self._index.random_(-(-size // folds), generator=self._random)
        self._index.mul_(folds).add_(self._fold).remainder_(size)
        self._noise.normal_(generator=self._random)
        remaining = (1 + math.cos(math.pi * self.step / self.schedule.steps)) / 2
        torch.mul(self._paces, self.algorithm.settings.learning_rate * remaining, out=self.learning_rates)

    def _pattern(self, steps: Iterable[int]) -> tuple[bool, ...]:
        """Steps with the same pattern do the same work."""
        return tuple(when(step) for step in steps for when in self._timings)

    def _batches(self, steps: range) -> Iterator[tuple[int, Any]]:
        assert self._sampler
        return zip(steps, self._sampler.batches(self._index[: len(steps)], self._noise[: len(steps)]), strict=True)

    def _chunk(self, steps: range) -> Iterator[Tensor]:
        for step, batch in self._batches(steps):
            yield from self.update(batch, step)

    def _play(self, steps: range) -> None:
        for step, batch in self._batches(steps):
            if (pattern := self._pattern([step])) not in self._tapes:
                self._tapes[pattern] = Tape(batch)
            self._tapes[pattern].play(partial(self.update, step=step), batch)


def terms_of(phase: Phase, batch: Any) -> Generator[Tensor, None, dict[str, Tensor]]:
    result = phase.loss(batch)
    loss = result if isinstance(result, Tensor | dict) else (yield from result)
    return loss if isinstance(loss, dict) else {"loss": loss}


def _pieces(phase: Phase, batch: Any) -> Iterable[Any]:
    return phase.split(batch) if phase.split else (batch,)


@contextmanager
def _frozen(parameters: list[torch.nn.Parameter]) -> Iterator[None]:
    """A loss may pass through networks that its phase does not train. This saves their gradients."""
    for parameter in parameters:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = True


def _floats(network: torch.nn.Module) -> list[Tensor]:
    """Parameters and running statistics, detached."""
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
