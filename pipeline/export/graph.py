"""A trained policy, with its preprocessing and its exploration, as one ONNX graph."""

import logging
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.algorithms.base import Algorithm
from pipeline.core.features import Encoder
from pipeline.core.policies import uniform
from pipeline.errors import PipelineError
from pipeline.export import serving
from pipeline.schema import Layout, Rows
from pipeline.storage import atomically, write_json

_INPUTS = {
    "continuous": ["state"],
    "discrete": ["state", "allowed"],
    "parametric": ["state", "allowed", "candidates"],
}


class ServedPolicy(nn.Module):
    """Raw values to probabilities [B, A]; or to a Gaussian's mean, spread and bounds [B, 4, C] in raw units."""

    def __init__(self, algorithm: Algorithm, layout: Layout) -> None:
        super().__init__()
        self.algorithm, self.encoder, self.layout = algorithm, Encoder(layout), layout

    def forward(
        self, state: Tensor, allowed: Tensor | None = None, candidates: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        nothing = state[:, :0]
        seen = self.encoder(
            state,
            nothing.bool() if allowed is None else allowed,
            nothing if candidates is None else candidates,
        )
        policy, settings = self.algorithm.policy(seen), self.algorithm.settings
        if self.layout.kind == "continuous":
            scaler = self.encoder.action
            mean, std = (
                scaler.restore(policy[:, 0]),
                policy[:, 1].clamp(min=settings.bandwidth).double() / scaler.slope,
            )
            bounds = (
                torch.tensor(b, dtype=torch.float64).expand_as(mean)
                for b in (self.layout.low, self.layout.high)
            )
            return (torch.stack([mean, std, *bounds], 1),)
        explored = (1 - settings.exploration) * policy + settings.exploration * uniform(seen.allowed)
        predicted = self.algorithm.predicted_outcomes(seen)
        return (explored,) if predicted is None else (explored, predicted)


def export(algorithm: Algorithm, layout: Layout, check_on: Rows, folder: Path, /, **description: Any) -> None:
    """Write the graph, what it needs to know, and the code that serves it."""
    policy, names = ServedPolicy(algorithm.cpu(), layout).eval(), _INPUTS[layout.kind]
    rows = check_on[np.resize(np.flatnonzero(check_on.acted), 64)]
    raw = {name: np.ascontiguousarray(getattr(rows, name)) for name in names}
    example, free = tuple(map(torch.from_numpy, raw.values())), torch.export.Dim.DYNAMIC
    per_choice = {0: free, 1: free} if layout.kind == "parametric" else {0: free}
    # A size of 1 would be fixed in the graph, so trace with at least two candidates.
    traced = (
        example if layout.kind != "parametric" else (example[0], *(torch.cat([t, t], 1) for t in example[1:]))
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with atomically(folder) as draft, warnings.catch_warnings(action="ignore"), torch.no_grad():
        draft.mkdir()
        torch.onnx.export(
            policy,
            traced,
            draft / serving.GRAPH,
            input_names=names,
            dynamic_shapes=[{0: free}, per_choice, per_choice][: len(names)],
            external_data=False,
            verbose=False,
        )
        write_json(draft / serving.DESCRIPTION, {"layout": asdict(layout), **description})
        shutil.copyfile(serving.__file__, draft / "serving.py")
        served, trained = serving.Decider(draft).run(**raw)[0], policy(*example)[0].numpy()
        differs = ~np.isclose(served, trained, rtol=1e-3, atol=1e-3).reshape(len(rows), -1).all(1)
        # Rounding may flip a greedy choice between two all but equal actions.
        if differs.mean() > 0.1 or not np.isfinite(served).all():
            raise PipelineError(
                f"the exported policy differs from the trained one on {differs.mean():.0%} of rows"
            )
