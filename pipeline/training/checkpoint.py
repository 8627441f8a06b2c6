"""A learner's whole state in one NumPy archive, which has checksums and is read without unpickling."""

import io
import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from pipeline.storage import FORMAT_VERSION, Location, atomically, check_format, read_bytes
from pipeline.training.learner import Learner


def save(path: Location, learner: Learner, notes: dict[str, Any]) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in learner.algorithm.state_dict().items()}
    for phase, optimizer in enumerate(learner.optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{phase}/{parameter}/{name}": tensor for name, tensor in state.items()}
    header = json.dumps(
        {"format_version": FORMAT_VERSION, "step": learner.step, "notes": notes, "tensors": len(tensors)}
    )
    archive = io.BytesIO()  # Writing straight to a full disk would leave a half-closed archive that complains later.
    np.savez(archive, header=header, **{name: tensor.cpu().numpy() for name, tensor in tensors.items()})
    with atomically(path) as draft:
        draft.write_bytes(archive.getbuffer())
        if path.exists():
            path.rename(str(_previous(path)))


def _previous(path: Location) -> Location:
    return path.with_suffix(".previous.npz")


def _read(path: Location) -> tuple[dict[str, Any], dict[str, Any]] | None:
    with suppress(FileNotFoundError):
        content = io.BytesIO(read_bytes(path))
        # What damage raises depends on where it is: in the index, a checksum, an array's header or its bytes.
        with suppress(Exception), np.load(content, allow_pickle=False) as archive:
            header = json.loads(str(archive["header"]))
            arrays = {name: archive[name] for name in archive if name != "header"}
            # A damaged index can hide entries without any error.
            return (header, arrays) if header.get("tensors", len(arrays)) == len(arrays) else None
    return None


def restore(path: Location, learner: Learner) -> dict[str, Any] | None:
    """Return the saved notes; or None, leaving the learner as it was, if neither of the last two is intact."""
    if not (found := _read(path) or _read(_previous(path))):
        return None
    header, arrays = found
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
