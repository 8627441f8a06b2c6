import json
import logging
import sys
import time

import d3rlpy
import gymnasium
import numpy as np
import structlog
import torch

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
ARRAYS = dict(np.load("arrays.npz"))
QUIET = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}


def dataset():
    return d3rlpy.dataset.MDPDataset(*(ARRAYS[name] for name in ("state", "action", "reward", "terminal", "timeout")))


def rate(config, batch_size, device, compiled, seconds):
    """Updates a second, each with its own sampled batch, as in `fit`."""
    data = dataset()
    model = getattr(d3rlpy.algos, config)(batch_size=batch_size, compile_graph=compiled).create(device=f"{device}:0")
    model.build_with_dataset(data)
    rates = []
    for _ in range(4):  # The first warms up.
        count, start = 0, time.perf_counter()
        while count < 5 or time.perf_counter() - start < seconds / 3:
            model.update(data.sample_transition_batch(batch_size))
            count += 1
        if device == "cuda":
            torch.cuda.synchronize()
        rates.append(count / (time.perf_counter() - start))
    return float(np.median(rates[1:]))


def learn(config, steps, seed, simulator, episodes):
    """The mean return after training at d3rlpy's defaults, with its scalers and batches of 256."""
    d3rlpy.seed(seed)
    scalers = {
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
        "action_scaler": d3rlpy.preprocessing.MinMaxActionScaler(),
    }
    model = getattr(d3rlpy.algos, config)(batch_size=256, **scalers).create()
    model.fit(dataset(), steps, steps, **QUIET)
    env = gymnasium.make(simulator)
    env.reset(seed=seed)
    return float(d3rlpy.metrics.evaluate_qlearning_with_environment(model, env, episodes))


def fqe(gamma, steps, seed):
    """The start value of the deterministic policy that takes `choices` in the states `features`."""
    d3rlpy.seed(seed)
    data, features, choices = dataset(), torch.tensor(ARRAYS["features"]), torch.tensor(ARRAYS["choices"])
    policy = d3rlpy.algos.DQNConfig().create()
    policy.build_with_dataset(data)
    policy.impl.inner_predict_best_action = lambda state: choices[torch.cdist(state, features).argmin(1)]
    model = d3rlpy.ope.DiscreteFQE(policy, d3rlpy.ope.FQEConfig(gamma=gamma))
    model.fit(data, steps, steps, **QUIET)
    starts = np.stack([episode.observations[0] for episode in data.episodes])
    return float(model.predict_value(starts, policy.predict(starts)).mean())


print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
