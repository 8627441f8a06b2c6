"""A trained policy, with its preprocessing and its exploration, as one ONNX graph."""

import logging
import shutil
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline import serving
from pipeline.algorithms.base import Algorithm
from pipeline.core.features import Encoder
from pipeline.core.pixels import frame_stacks
from pipeline.core.policies import uniform
from pipeline.errors import PipelineError
from pipeline.export.model import raw_inputs
from pipeline.schema import Layout, Observation, Rows
from pipeline.serving.decider import DESCRIPTION, GRAPH, Decider
from pipeline.storage import Location, atomically, write_json

WEIGHTS = "weights.npz"  # For a later run to start from. Serving does not read it.


class ServedPolicy(nn.Module):
    """Raw values to probabilities [B, A]; or to a Gaussian's mean, spread and bounds [B, 4, C] in raw units."""

    def __init__(self, algorithm: Algorithm, layout: Layout) -> None:
        super().__init__()
        self.algorithm, self.encoder, self.layout = algorithm, Encoder(layout), layout
        needed = (layout.state or not layout.pictures, layout.choices, layout.kind == "parametric", layout.pictures)
        self.inputs = [name for name, used in zip(Observation._fields, needed, strict=True) if used]

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        """Takes `inputs`, in their order."""
        raw, nothing = (dict(zip(self.inputs, given, strict=True)), given[0].new_zeros(given[0].shape[0], 0).float())
        seen = self.encoder(*(raw.get(name, nothing) for name in Observation._fields))
        policy, settings = self.algorithm.policy(seen), self.algorithm.settings
        if self.layout.kind == "continuous":
            scaler = self.encoder.action
            mean, std = (
                scaler.restore(policy[:, 0]),
                policy[:, 1].clamp(min=settings.bandwidth).double() / scaler.slope,
            )
            bounds = (torch.tensor(b, dtype=torch.float64).expand_as(mean) for b in (self.layout.low, self.layout.high))
            return (torch.stack([mean, std, *bounds], 1),)
        explored = (1 - settings.exploration) * policy + settings.exploration * uniform(seen.allowed)
        predicted = self.algorithm.predicted_outcomes(seen)
        return (explored,) if predicted is None else (explored, predicted)


def export(algorithm: Algorithm, layout: Layout, check_on: Rows, folder: Location, /, **description: Any) -> None:
    """Write the graph, what it needs to know, and the code that serves it."""
    policy = ServedPolicy(algorithm.cpu(), layout).eval()
    names, rows = policy.inputs, np.resize(np.flatnonzero(check_on.acted), 64)
    raw = raw_inputs(check_on, rows, frame_stacks(check_on, layout.frames))
    example, traced, shapes = [torch.from_numpy(raw[name]) for name in names], [], []
    for name, tensor in zip(names, example, strict=True):
        # A request may offer any number of candidates. A size of 1 would be fixed, so trace with more.
        varies = layout.kind == "parametric" and name in ("allowed", "candidates")
        traced.append(torch.cat([tensor, tensor], 1) if varies else tensor)
        shapes.append(dict.fromkeys(range(1 + varies), torch.export.Dim.DYNAMIC))
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with atomically(folder) as draft, warnings.catch_warnings(action="ignore"), torch.no_grad():
        draft.mkdir()
        program = torch.onnx.export(
            policy, tuple(traced), input_names=names, dynamic_shapes=(tuple(shapes),), verbose=False
        )
        assert program
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        program.save(draft / GRAPH, external_data=False)
        write_json(draft / DESCRIPTION, {"layout": asdict(layout), **description})
        np.savez(draft / WEIGHTS, **{name: tensor.numpy() for name, tensor in algorithm.state_dict().items()})
        shutil.copytree(serving.__path__[0], draft / "serving", ignore=shutil.ignore_patterns("__pycache__"))
        served, trained = Decider(draft).run(**raw)[0], policy(*example)[0].numpy()
        differs = ~np.isclose(served, trained, rtol=1e-3, atol=1e-3).reshape(len(rows), -1).all(1)
        # Rounding may flip a greedy choice between two all but equal actions.
        if differs.mean() > 0.1 or not np.isfinite(served).all():
            raise PipelineError(f"the exported policy differs from the trained one on {differs.mean():.0%} of rows")
