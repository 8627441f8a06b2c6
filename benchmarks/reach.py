"""A small task that is seen only as pixels: `benchmarks.reach:Reach-v0`."""

import gymnasium as gym
import numpy as np

SIZE, STEPS = 21, 12


class Reach(gym.Env):
    """Steer a dot to the cross in the middle. The reward falls from 1 with their distance."""

    observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE, 1), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dot, self.goal = self.np_random.uniform(1, SIZE - 2, 2), np.full(2, SIZE // 2)
        return self._picture(), {}

    def step(self, action):
        self.dot = np.clip(self.dot + 2.5 * action, 1, SIZE - 2)
        return self._picture(), float(1 - np.linalg.norm(self.dot - self.goal) / 10), False, False, {}

    def _picture(self):
        picture = self.np_random.integers(0, 30, (SIZE, SIZE, 1), np.uint8)
        (x, y), (u, v) = self.goal.round().astype(int), self.dot.round().astype(int)
        picture[x - 2 : x + 3, y] = picture[x, y - 2 : y + 3] = 140
        picture[u - 1 : u + 2, v - 1 : v + 2] = 255
        return picture


gym.register("Reach-v0", Reach, max_episode_steps=STEPS)
