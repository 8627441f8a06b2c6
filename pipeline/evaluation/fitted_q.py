"""Fitted Q evaluation (arXiv:1903.08738) of several frozen policies at once, for the reward and each metric."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algorithms.base import Algorithm, Phase, Settings, Target
from pipeline.core.networks import ActionValues, frozen_copy, mlp
from pipeline.core.policies import Gaussian
from pipeline.evaluation.fitting import fit_by_validation, start, steps_for
from pipeline.evaluation.sample import Sample
from pipeline.schema import Array, Batch, Observation, Problem
from pipeline.training.learner import build
from pipeline.training.pool import Pool

_SETTINGS = Settings(hidden=(128, 128), learning_rate=1e-3, weight_decay=0.05)
_TARGET_RATE = 0.2
_LARGEST_RATIO = 20.0
_ACTION_DRAWS = 16
_ROUNDS = 4
_TOLERANCE = 0.1  # Of the spread of logged returns.


class Values(NamedTuple):
    """For P policies and K outcomes, in units of `Problem.scale`."""

    q: Tensor  # [n, P, K] at the logged action
    v: Tensor  # [n, P, K] expected under the policy
    reward: Tensor  # [n, P, K] one step's, at the logged action
    expected_reward: Tensor  # [n, P, K]
    features: Tensor  # [n, H] what the network has learned of the state


class FittedQ(Algorithm):
    """Policies that are known in full get action values, beside one model of the one-step outcomes.

    A policy known only by its ratio at the logged action, as the logging policy is, gets a state value
    from importance-weighted rows. These come last in `Values`.
    """

    def __init__(self, settings: Settings, problem: Problem, policies: Tensor, ratios: Tensor) -> None:
        super().__init__(settings, problem)
        self.policies = policies  # [n, P, ...] for each row of the pool
        self.ratios = ratios.clamp(max=_LARGEST_RATIO)  # [n, R]
        self.level = torch.tensor(problem.level)
        one_step = [level / problem.horizon for level in problem.level]
        self.q = ActionValues(problem, settings.hidden, [*problem.level * policies.shape[1], *one_step])
        self.v = mlp(problem.state_width, settings.hidden, ratios.shape[1] * len(self.level))
        both = nn.ModuleList([self.q, self.v])
        self.q_target, self.v_target = lagging = frozen_copy(both)
        self.noise_width = problem.action_width if problem.kind == "continuous" else 0
        self.phases = (Phase("value", self.loss, trains=both),)
        self.targets = (Target(lagging, follows=both, rate=_TARGET_RATE),)

    def loss(self, batch: Batch) -> Tensor:
        q, v = self._by_outcome(self.q.at(batch.now, batch.action)), self._state_value(self.v, batch.now)
        next_q, next_v = torch.zeros_like(q), torch.zeros_like(v)
        if self.problem.horizon > 1:
            with torch.no_grad():
                next_q[:, :-1] = self._expected(self.q_target, batch.next, batch.next_row, batch.noise)[0]
                next_v = self._state_value(self.v_target, batch.next)
        outcome, discount = batch.outcome.unsqueeze(1), batch.discount.view(-1, 1, 1)
        q_error, v_error = q - (outcome + discount * next_q), v - (outcome + discount * next_v)
        return q_error.square().mean() + (self.ratios[batch.row].unsqueeze(-1) * v_error.square()).mean()

    @torch.no_grad()
    def values(self, pool: Pool, row: Array) -> Values:
        draws = _ACTION_DRAWS if self.noise_width else 1
        sobol = torch.quasirandom.SobolEngine(max(1, self.noise_width), scramble=True, seed=0).draw(draws)
        blocks = []
        for block, seen in pool.blocks(row):
            # Evenly spread draws, moved at random in each row so that their error does not add up.
            shift = torch.rand(len(block), sobol.shape[1], generator=torch.Generator().manual_seed(int(block[0])))
            noises = torch.special.ndtri(((sobol.unsqueeze(1) + shift) % 1).clamp(1e-6, 1 - 1e-6))
            v, expected = torch.stack([self._expected(self.q, seen, block, noise) for noise in noises]).mean(0)
            q, blind = self._by_outcome(self.q.at(seen, pool.action[block])), self._state_value(self.v, seen)
            none = torch.zeros_like(blind)
            parts = ((q[:, :-1], blind), (v, blind), (q[:, -1:].expand_as(v), none), (expected, none))
            blocks.append((*(torch.cat(part, 1) for part in parts), self.v[:-1](seen.state)))
        return Values(*map(torch.cat, zip(*blocks, strict=True)))

    def _expected(self, q: nn.Module, seen: Observation, row: Tensor, noise: Tensor) -> Tensor:
        """[2, B, P, K]: the value, and the one-step outcomes, under each policy."""
        assert isinstance(q, ActionValues)
        policy = self.policies[row]
        if self.problem.kind == "continuous":
            values = self._by_outcome(q.of(seen.state, Gaussian.of(policy).sample(noise.unsqueeze(1))))
            return torch.stack([values[:, :-1].diagonal(dim1=1, dim2=3), values[:, -1]]).transpose(2, 3)
        values, shares = self._by_outcome(q(seen)), policy.unsqueeze(2)
        return torch.stack([(values[:, :-1] * shares).sum(-1), (values[:, -1:] * shares).sum(-1)])

    def _state_value(self, network: nn.Module, seen: Observation) -> Tensor:
        return self.level + self._by_outcome(network(seen.state))

    def _by_outcome(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (-1, len(self.level)))


def fit_q(sample: Sample, pool: Pool, training: Array, policies: Tensor, ratios: Tensor) -> tuple[FittedQ, Array]:
    """Also says, for each policy, whether its values at the start states had stopped moving."""
    model = build(partial(FittedQ, policies=policies, ratios=ratios), _SETTINGS, pool.problem, sample.seed)
    assert isinstance(model, FittedQ)
    if pool.problem.horizon == 1:
        fit_by_validation(model, sample, pool, training)
        return model, np.ones(policies.shape[1] + ratios.shape[1], bool)
    starts = np.flatnonzero(np.roll(sample.rows.ending, 1))[:2048]
    steps, before = (steps_for(len(training), passes=3, at_least=30 * pool.problem.horizon), torch.tensor(np.inf))
    for attempt in range(_ROUNDS):  # Each restarts the learning rate, whose decay alone would still any value.
        start(model, sample, pool.view(use=training), steps, attempt).advance(steps)
        now = model.values(pool, starts).v.mean(0)
        if (settled := ((now - before).abs() < _TOLERANCE).all(-1)).all():
            break
        before = now
    return model, settled.numpy()
