"""Continuous problems whose values are found by simulation. A policy maps states to Gaussians [n, 4, C]."""

from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.problems import in_episode_order, layout_for
from pipeline.core.policies import Gaussian
from pipeline.schema import Ending, Field, Rows


def gaussians(mean, spread):
    return np.stack(np.broadcast_arrays(np.clip(mean, -1, 1), spread, -1, 1), 1).astype(np.float32)


class Simulated:
    """A subclass has `gamma`, `length`, `ending`, `begin`, `step`, and the policies `logging` and `best()`."""

    def draw(self, episodes, seed, policy=None):
        random, steps = np.random.default_rng(seed), []
        state = self.begin(random, episodes)
        for time in range(self.length):
            gaussian = Gaussian.of(torch.tensor((policy or self.logging)(state.astype(np.float32))))
            action = gaussian.sample(torch.tensor(random.normal(size=gaussian.mean.shape), dtype=torch.float32))
            following, reward = self.step(random, state, action.double().numpy())
            steps.append(
                Rows(
                    state=state.astype(np.float32),
                    action=action.double().numpy(),
                    acted=np.ones(episodes, bool),
                    allowed=np.zeros((episodes, 0), bool),
                    candidates=np.zeros((episodes, 0, 0), np.float32),
                    propensity=gaussian.log_prob(action).exp().double().numpy(),
                    outcome=reward[:, None],
                    time=np.full(episodes, float(time)),
                    ending=np.full(episodes, self.ending * (time == self.length - 1), np.int8),
                    extra={"episode": np.arange(episodes)},
                )
            )
            state = following
        return in_episode_order(steps)

    def value(self, policy, episodes=20_000):
        episodes = min(episodes, 200_000 // self.length)
        rows = self.draw(episodes, 987, policy)
        return float(self.gamma**rows.time @ rows.outcome[:, 0] / episodes)

    def layout(self, rows):
        width = rows.action.shape[1]
        fields = tuple(Field(("a", i)) for i in range(width))
        return layout_for(rows, "continuous", action_fields=fields, low=(-1.0,) * width, high=(1.0,) * width)


@dataclass(frozen=True)
class Swing(Simulated):
    """Swing a weak pendulum up and hold it there. The logs' controller is timid and noisy, and never holds it."""

    gamma, length, ending = 0.98, 200, Ending.TRUNCATED

    def begin(self, random, n):
        angle = random.uniform(-np.pi, np.pi, n)
        return np.column_stack([np.cos(angle), np.sin(angle), random.uniform(-1, 1, n)])

    def step(self, random, state, action):
        angle, torque = np.arctan2(state[:, 1], state[:, 0]), 2 * action[:, 0]
        cost = angle**2 + 0.1 * state[:, 2] ** 2 + 0.001 * torque**2
        speed = np.clip(state[:, 2] + 0.05 * (15 * state[:, 1] + 3 * torque), -8, 8)
        return np.column_stack([np.cos(angle + 0.05 * speed), np.sin(angle + 0.05 * speed), speed]), -cost

    def control(self, state):
        cos, sin, speed = state.T
        pumping = np.tanh(speed * (15 * (1 - cos) - speed**2 / 2))
        return np.where(cos > 0.8, -5 * sin - speed, pumping).clip(-1, 1)[:, None]

    def logging(self, state):
        return gaussians(0.3 * self.control(state), 0.6)

    def best(self):
        return lambda state: gaussians(self.control(state), 0.01)


@dataclass(frozen=True)
class Dosing(Simulated):
    """Two doses, given once. The logs stay close to a rule of thumb, and a high total dose does great harm."""

    gamma, length, ending = 1.0, 1, Ending.TERMINAL

    def begin(self, random, n):
        return np.column_stack([random.normal(70, 12, n), random.lognormal(0, 0.5, n), random.normal(size=(n, 4))])

    def ideal(self, state):
        return np.column_stack([(state[:, 0] - 70) / 40, 0.5 * np.tanh(np.log(state[:, 1]) + state[:, 2] / 2)])

    def step(self, random, state, action):
        benefit = np.exp(-2 * ((action - self.ideal(state)) ** 2).sum(1))
        return state, 100 * (benefit - 3 * np.maximum(action.sum(1) - 0.9, 0) + random.normal(0, 0.3, len(state)))

    def logging(self, state):
        return gaussians(np.column_stack([(state[:, 0] - 75) / 80, np.full(len(state), -0.1)]), 0.2)

    def best(self):
        return lambda state: gaussians(self.ideal(state), 0.01)
