"""A learner's whole state in one NumPy archive, which has checksums and is read without unpickling."""

import io
import json
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from pipeline.storage import FORMAT_VERSION, Location, atomically, check_format, read_bytes
from pipeline.training.learner import Learner


def _tensors(learner: Learner) -> dict[str, torch.Tensor]:
    tensors = {f"model/{name}": tensor for name, tensor in learner.algorithm.state_dict().items()}
    for phase, optimizer in enumerate(learner.optimizers):
        tensors |= {f"optimizer/{phase}/{name}": tensor for name, tensor in optimizer.state().items()}
    return tensors


def save(path: Location, learner: Learner, notes: dict[str, Any]) -> None:
    tensors = _tensors(learner)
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
    for name, tensor in _tensors(learner).items():
        if name in arrays or name.startswith("model/"):  # An optimiser that had taken no step may be absent.
            tensor.copy_(torch.from_numpy(arrays[name]))
    learner.step = header["step"]
    notes: dict[str, Any] = header["notes"]
    return notes
