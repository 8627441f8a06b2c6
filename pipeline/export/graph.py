"""A trained policy, with its preprocessing and its exploration, as one ONNX graph."""

import logging
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from pipeline import serving
from pipeline.algorithms.base import Algorithm, Settings
from pipeline.core.features import Encoder
from pipeline.core.pixels import frame_stacks
from pipeline.core.policies import uniform
from pipeline.errors import PipelineError
from pipeline.export.model import raw_inputs
from pipeline.schema import Array, Layout, Observation, Rows
from pipeline.serving.decider import DESCRIPTION, GRAPH, Decider
from pipeline.storage import Location, atomically, write_json

WEIGHTS = "weights.npz"  # For a later run to start from. Serving does not read it.


class Serving(NamedTuple):
    """One way to serve a learner."""

    settings: Settings
    folder: Location
    description: dict[str, Any]


class ServedPolicies(nn.Module):
    """Raw values to probabilities [B, A]; or to a Gaussian's mean, spread and bounds [B, 4, C] in raw units.

    There is one output for each of `servings`, and then the predicted outcomes, if the algorithm has them.
    """

    def __init__(self, algorithm: Algorithm, layout: Layout, servings: Sequence[Settings]) -> None:
        super().__init__()
        self.algorithm, self.encoder, self.layout, self.servings = algorithm, Encoder(layout), layout, servings
        needed = (layout.state or not layout.pictures, layout.choices, layout.kind == "parametric", layout.pictures)
        self.inputs = [name for name, used in zip(Observation._fields, needed, strict=True) if used]

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        """Takes `inputs`, in their order."""
        raw, nothing = (dict(zip(self.inputs, given, strict=True)), given[0].new_zeros(given[0].shape[0], 0).float())
        seen = self.encoder(*(raw.get(name, nothing) for name in Observation._fields))
        policies = zip(self.algorithm.policy_for_each(seen, self.servings), self.servings, strict=True)
        if self.layout.kind == "continuous":
            return tuple(self._in_raw_units(policy, each.bandwidth) for policy, each in policies)
        anything, predicted = uniform(seen.allowed), self.algorithm.predicted_outcomes(seen)
        explored = tuple((1 - each.exploration) * policy + each.exploration * anything for policy, each in policies)
        return explored if predicted is None else (*explored, predicted)

    def _in_raw_units(self, policy: Tensor, bandwidth: float) -> Tensor:
        scaler = self.encoder.action
        mean, std = scaler.restore(policy[:, 0]), policy[:, 1].clamp(min=bandwidth).double() / scaler.slope
        bounds = (torch.tensor(b, dtype=torch.float64).expand_as(mean) for b in (self.layout.low, self.layout.high))
        return torch.stack([mean, std, *bounds], 1)


def export(algorithm: Algorithm, layout: Layout, check_on: Rows, servings: Sequence[Serving]) -> None:
    """For each, write the graph, what it needs to know, and the code that serves it. They share one slow trace."""
    policies = ServedPolicies(algorithm.cpu(), layout, [each.settings for each in servings]).eval()
    raw = raw_inputs(check_on, np.resize(np.flatnonzero(check_on.acted), 64), frame_stacks(check_on, layout.frames))
    example = [torch.from_numpy(raw[name]) for name in policies.inputs]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        whole, trained = _traced(policies, example), policies(*example)
    for index, (_, folder, description) in enumerate(servings):
        with atomically(folder) as draft:
            draft.mkdir()
            ir.save(_only(whole, [index, *range(len(servings), len(trained))]), draft / GRAPH)
            write_json(draft / DESCRIPTION, {"layout": asdict(layout), **description})
            np.savez(draft / WEIGHTS, **{name: tensor.numpy() for name, tensor in algorithm.state_dict().items()})
            shutil.copytree(serving.__path__[0], draft / "serving", ignore=shutil.ignore_patterns("__pycache__"))
            _check(Decider(draft).run(**raw)[0], trained[index].numpy())


def _traced(policies: ServedPolicies, example: Sequence[Tensor]) -> ir.Model:
    traced, shapes = [], []
    for name, tensor in zip(policies.inputs, example, strict=True):
        # A request may offer any number of candidates. A size of 1 would be fixed, so trace with more.
        varies = policies.layout.kind == "parametric" and name in ("allowed", "candidates")
        traced.append(torch.cat([tensor, tensor], 1) if varies else tensor)
        shapes.append(dict.fromkeys(range(1 + varies), torch.export.Dim.DYNAMIC))
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    program = torch.onnx.export(
        policies, tuple(traced), input_names=policies.inputs, dynamic_shapes=(tuple(shapes),), verbose=False
    )
    assert program
    return program.model


def _only(whole: ir.Model, outputs: Sequence[int]) -> ir.Model:
    """Its order and its names follow from these outputs alone, so one policy always gives the same bytes."""
    model = whole.clone()
    graph, kept = model.graph, [_original(model.graph.outputs[index]) for index in outputs]
    needed: dict[ir.Node, None] = {}

    def visit(value: ir.Value | None) -> None:
        if value and (node := value.producer()) is not None and node not in needed:
            for each in node.inputs:
                visit(each)
            needed[node] = None

    for output in kept:
        visit(output)
    graph.outputs[:] = kept
    graph.extend(needed)  # This moves them to the end, in order.
    RemoveUnusedNodesPass()(model)
    values = dict.fromkeys(value for node in graph for value in (*node.inputs, *node.outputs) if value)
    for index, value in enumerate(values):
        value.name = value.name if value.is_graph_input() else f"v{index}"
        value.metadata_props.clear()
    graph.initializers.update({name: graph.initializers.pop(name) for name in sorted(graph.initializers)})
    for node in graph.all_nodes():
        node.name = None
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    graph.metadata_props.clear()
    return model


def _original(value: ir.Value) -> ir.Value:
    """An output that equals an earlier one is made a copy of it."""
    node = value.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Identity" else None
    return _original(source) if source and source.producer() is not None else value


def _check(served: Array, trained: Array) -> None:
    differs = ~np.isclose(served, trained, rtol=1e-3, atol=1e-3).reshape(len(served), -1).all(1)
    # Rounding may flip a greedy choice between two all but equal actions.
    if differs.mean() > 0.1 or not np.isfinite(served).all():
        raise PipelineError(f"the exported policy differs from the trained one on {differs.mean():.0%} of rows")
