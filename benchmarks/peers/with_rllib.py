import json
import sys
import time

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms import dqn, iql, sac
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

ARRAYS = dict(np.load("arrays.npz"))
CONFIGS = {"dqn": lambda: dqn.DQNConfig().training(dueling=False), "iql": iql.IQLConfig, "sac": sac.SACConfig}


def rate(algorithm, batch_size):
    """Its learner alone, fed from arrays in memory. That spares it Ray Data and its connectors."""
    state, action = ARRAYS["state"], ARRAYS["action"]
    actions = gym.spaces.Discrete(action.max() + 1) if action.ndim == 1 else gym.spaces.Box(-1, 1, action.shape[1:])
    spaces = gym.spaces.Box(-np.inf, np.inf, state.shape[1:]), actions
    model = DefaultModelConfig(fcnet_hiddens=[256, 256], fcnet_activation="relu", head_fcnet_hiddens=[])
    config = CONFIGS[algorithm]().environment(observation_space=spaces[0], action_space=actions)
    learner = config.rl_module(model_config=model).build_learner(spaces={DEFAULT_MODULE_ID: spaces})
    random, ones, rates, step = np.random.default_rng(0), np.ones(batch_size, np.float32), [], 0
    for _ in range(4):  # The first warms up.
        first, start = step, time.perf_counter()
        while step < first + 3 or time.perf_counter() - start < 1:
            row, step = random.integers(len(state) - 1, size=batch_size), step + 1
            columns = {"obs": state[row], "new_obs": state[row + 1], "actions": action[row], "n_step": ones}
            columns |= {"rewards": ARRAYS["reward"][row], "terminateds": ARRAYS["terminal"][row] > 0, "weights": ones}
            batch = MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(columns)}, batch_size)
            learner.update(batch=batch, timesteps={"num_env_steps_sampled_lifetime": step})
        rates.append((step - first) / (time.perf_counter() - start))
    return float(np.median(rates[1:]))


print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
