"""A learner's whole state in one NumPy archive, which has checksums and is read without unpickling."""

import json
import zipfile
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from pipeline.storage import FORMAT_VERSION, Location, atomically, check_format, local_copy
from pipeline.training.learner import Learner


def save(path: Location, learner: Learner, notes: dict[str, Any]) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in learner.algorithm.state_dict().items()}
    for phase, optimizer in enumerate(learner.optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{phase}/{parameter}/{name}": tensor for name, tensor in state.items()}
    header = json.dumps({"format_version": FORMAT_VERSION, "step": learner.step, "notes": notes})
    with atomically(path) as draft, draft.open("wb") as file:
        np.savez(file, header=header, **{name: tensor.cpu().numpy() for name, tensor in tensors.items()})


def restore(path: Location, learner: Learner) -> dict[str, Any] | None:
    """Return the saved notes; or None, leaving the learner as it was, if there is no intact checkpoint."""
    try:
        with local_copy(path) as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError):
        return None
    header = json.loads(str(arrays.pop("header")))
    check_format(header["format_version"], path)
    weights: dict[str, torch.Tensor] = {}
    states: list[dict[int, dict[str, torch.Tensor]]] = [defaultdict(dict) for _ in learner.optimizers]
    for key, values in arrays.items():
        match key.split("/"):
            case ["model", name]:
                weights[name] = torch.from_numpy(values)
            case ["optimizer", phase, parameter, name]:
                states[int(phase)][int(parameter)][name] = torch.from_numpy(values)
    learner.algorithm.load_state_dict(weights)
    for optimizer, state, rate in zip(learner.optimizers, states, learner.learning_rates, strict=True):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        optimizer.param_groups[0]["lr"] = rate  # Loading replaced it with a copy.
    learner.step = header["step"]
    notes: dict[str, Any] = header["notes"]
    return notes
