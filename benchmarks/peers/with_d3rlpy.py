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


print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
