import json
import logging
import sys
import time

import d3rlpy
import numpy as np
import structlog
import torch

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
ARRAYS = dict(np.load("arrays.npz"))


def dataset(choices=None):
    columns = (ARRAYS[name] for name in ("state", "action", "reward", "terminal", "timeout"))
    return d3rlpy.dataset.MDPDataset(*columns, action_size=choices)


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


def learn(config, settings, steps, seed, choices, keep):
    """Its values [n, A] at the `query` states; or, for continuous actions, its policy saved at `keep`."""
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if settings:  # The grid also gets rewards in sensible units.
        scalers["reward_scaler"] = d3rlpy.preprocessing.MultiplyRewardScaler(1 / max(1, ARRAYS["reward"].std()))
    model = getattr(d3rlpy.algos, config)(**scalers, **settings).create()
    fit(model, dataset(choices or None), steps)
    return values(model, choices) if choices else model.save_policy(keep)


def fit(model, data, steps):
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    model.fit(data, n_steps=steps, n_steps_per_epoch=steps, save_interval=2, **quiet)


def values(model, choices):
    states = ARRAYS["query"]
    return np.column_stack([model.predict_value(states, np.full(len(states), a)) for a in range(choices)]).tolist()


print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
