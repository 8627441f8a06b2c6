import json
import logging
import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import structlog
import torch

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
ARRAYS = dict(np.load("arrays.npz"))


def dataset(choices=None):
    columns = (ARRAYS[name] for name in ("state", "action", "reward", "terminal", "timeout"))
    return d3rlpy.dataset.MDPDataset(*columns, action_size=choices)


def rate(config, batch_size, device, compiled):
    """Updates a second, each with its own sampled batch, as in `fit`."""
    data = dataset()
    model = getattr(d3rlpy.algos, config)(batch_size=batch_size, compile_graph=compiled).create(device=f"{device}:0")
    model.build_with_dataset(data)
    rates = []
    for _ in range(4):  # The first warms up.
        count, start = 0, time.perf_counter()
        while count < 5 or time.perf_counter() - start < 1:
            model.update(data.sample_transition_batch(batch_size))
            count += 1
        if device == "cuda":
            torch.cuda.synchronize()
        rates.append(count / (time.perf_counter() - start))
    return float(np.median(rates[1:]))


def create(config, settings, seed):
    d3rlpy.seed(seed)
    scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if settings:  # The grid also gets rewards in sensible units.
        scalers["reward_scaler"] = d3rlpy.preprocessing.MultiplyRewardScaler(1 / max(1, ARRAYS["reward"].std()))
    return getattr(d3rlpy.algos, config)(**scalers, **settings).create()


def learn(config, settings, steps, seed, choices, keep):
    """Its values [n, A] at the `query` states; or, for continuous actions, its policy saved at `keep`."""
    torch.set_num_threads(1)
    model = create(config, settings, seed)
    fit(model, dataset(choices or None), steps)
    return values(model, choices) if choices else model.save_policy(keep)


def race(config, settings, steps, every, seed, choices, fqe_steps):
    """Seconds since this process began, and its values, every so many steps; and the seconds that FQE then takes."""
    model, data, points = create(config, settings, seed), dataset(choices), []
    fit(model, data, steps, callback=lambda _, __, step: step % every or points.append((age(), values(model, choices))))
    same = {name: settings[name] for name in ("gamma", "learning_rate", "target_update_interval")}
    config = d3rlpy.ope.FQEConfig(batch_size=256, observation_scaler=model.observation_scaler, **same)
    fqe, before = d3rlpy.ope.DiscreteFQE(model, config), age()
    fit(fqe, data, fqe_steps)
    return {"points": points, "fqe_seconds": age() - before, "fqe": values(fqe, choices)}


def age():
    return time.time() - Path("arrays.npz").stat().st_mtime


def fit(model, data, steps, **options):
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    model.fit(data, n_steps=steps, n_steps_per_epoch=steps, save_interval=2, **quiet, **options)


def values(model, choices):
    states = ARRAYS["query"]
    return np.column_stack([model.predict_value(states, np.full(len(states), a)) for a in range(choices)]).tolist()


print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
