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


@dataclass(frozen=True)
class Reservoir(Simulated):
    """A day of selling stored water at a changing price. The logs release about what flows in, whatever the price."""

    gamma, length, ending = 0.99, 24, Ending.TERMINAL

    def begin(self, random, n):
        return np.column_stack(
            [np.zeros(n), random.uniform(200, 800, n), random.uniform(30, 70, n), random.normal(size=n)]
        )

    def step(self, random, state, action):
        hour, level, price, _ = state.T
        release = np.minimum(60 * (action[:, 0] + 1), level)
        level = np.minimum(level - release + random.gamma(4, 10, len(state)), 1000)
        later = 50 + 0.6 * (price - 50) + 10 * np.sin(hour * np.pi / 6) + random.normal(0, 6, len(state))
        following = np.column_stack([hour + 1, level, later, random.normal(size=len(state))])
        return following, release * (price - 0.15 * release)

    def logging(self, state):
        return gaussians((state[:, 1:2] - 500) / 2000 - 0.33, 0.2)

    def best(self):
        def policy(state):
            hour, level, price, _ = state.T
            return gaussians(((40 + level / (26 - hour) + 2.5 * (price - 50)) / 60 - 1)[:, None], 0.01)

        return policy
