"""An earlier model's weights, moved into networks whose inputs or actions may have changed since."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.core.landmarks import Table
from pipeline.core.networks import MLP, ActionValues, Actor, ItemEmbeddings

_FROM_THE_DATA = (".landmarks", ".offsets", "logged")  # Buffers that `Algorithm.look_at` has just set.


class Affine(NamedTuple):
    """The earlier model's inputs, as nearly as today's inputs tell them."""

    matrix: Tensor  # [earlier, today]
    offset: Tensor  # [earlier]

    @classmethod
    def fit(cls, earlier: Tensor, today: Tensor) -> "Affine":
        """From [n, width] views of the same rows. One regression covers features added, dropped and rescaled."""
        x, y = (each.double() - each.double().mean(0) for each in (today, earlier))
        matrix = torch.linalg.solve(x.T @ x + 1e-3 * torch.eye(x.shape[1]), x.T @ y).T.float()
        return cls(matrix, earlier.mean(0) - matrix @ today.mean(0))

    @classmethod
    def identity(cls, width: int) -> "Affine":
        return cls(torch.eye(width), torch.zeros(width))

    def beside(self, other: "Affine") -> "Affine":
        return Affine(torch.block_diag(self.matrix, other.matrix), torch.cat([self.offset, other.offset]))


class Heritage(NamedTuple):
    version: str
    weights: Mapping[str, Tensor]
    state: Affine
    described: Affine  # Of a candidate's or an item's features.
    actions: Tensor  # [A] Each discrete action's earlier index, or -1 if it is new.


@torch.no_grad()
def transplant(heritage: Heritage, algorithm: nn.Module) -> None:
    """What has no counterpart, such as a new action's output, keeps its initial value."""
    moved = dict(heritage.weights)
    for name, module in algorithm.named_modules():
        moved |= dict(_rewired(heritage, moved, f"{name}.", module, algorithm))
    for name, tensor in algorithm.state_dict().items():
        if name in moved and moved[name].shape == tensor.shape and not name.endswith(_FROM_THE_DATA):
            tensor.copy_(moved[name])


def _rewired(
    heritage: Heritage, old: Mapping[str, Tensor], at: str, module: nn.Module, algorithm: nn.Module
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(module, MLP) and (weight := old.get(f"{at}0.weight")) is not None:
        of_items = isinstance(algorithm.get_submodule(at[:-1].rpartition(".")[0]), ItemEmbeddings)
        shape = weight.shape[1], module.get_parameter("0.weight").shape[1]
        if inputs := heritage.described if of_items else _inputs(heritage, *shape):
            yield f"{at}0.weight", weight @ inputs.matrix
            yield f"{at}0.bias", old[f"{at}0.bias"] + weight @ inputs.offset
    elif isinstance(module, ActionValues | Actor) and module.output_per_action:
        outputs, shared = (module.outputs, 1) if isinstance(module, ActionValues) else (1, 0)
        head = len([*module.net.children()]) - 1
        for name in (f"{at}net.{head}.{kind}" for kind in ("weight", "bias")):
            if name in old:
                rows = old[name].unflatten(0, (outputs, -1))
                yield name, torch.cat([rows[:, :shared], _by_action(heritage, rows[:, shared:], 1)], 1).flatten(0, 1)
    elif isinstance(module, Table):  # Each new cell takes the entries of the earlier cell that its landmark is in.
        landmarks, offsets = old[f"{at}cells.landmarks"], old[f"{at}cells.offsets"]
        if inputs := _inputs(heritage, landmarks.shape[1], module.cells.landmarks.shape[1]):
            then = module.cells.landmarks.cpu() @ inputs.matrix.T + inputs.offset
            cell, own = (then @ landmarks.T + offsets).argmax(1), old[f"{at}own"]
            yield f"{at}shared", old[f"{at}shared"][cell]
            yield f"{at}own", _by_action(heritage, own[cell], 2) if own.numel() else own


def _inputs(heritage: Heritage, earlier: int, today: int) -> Affine | None:
    """A network takes the state, then columns that never change, then perhaps a candidate's features."""
    for tail in (heritage.described, Affine.identity(0)):
        widths = torch.tensor([earlier, today]) - torch.tensor(heritage.state.beside(tail).matrix.shape)
        if widths[0] == widths[1] >= 0:
            return heritage.state.beside(Affine.identity(int(widths[0]))).beside(tail)
    return None


def _by_action(heritage: Heritage, values: Tensor, axis: int) -> Tensor:
    blank = torch.zeros_like(values.narrow(axis, 0, 1))
    return torch.cat([blank, values], axis).index_select(axis, heritage.actions + 1)
