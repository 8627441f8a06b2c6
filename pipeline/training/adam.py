"""AdamW (arXiv:1711.05101), as one call of torch's fused kernel.

`torch.optim` runs the same kernel, but costs a twentieth of a small step, and seconds to import the compiler.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_USUAL = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class AdamW:
    """`rate` is read at each step, on the device, so a captured step follows it."""

    def __init__(self, parameters: Iterable[Tensor], rate: Tensor, weight_decay: float) -> None:
        self.parameters, self.count = list(parameters), torch.zeros_like(rate)
        self.means, self.squares = ([torch.zeros_like(each) for each in self.parameters] for _ in range(2))
        self._options = _USUAL | {"lr": rate, "weight_decay": weight_decay}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        shaped = [
            gradient.contiguous().view_as(each) for gradient, each in zip(gradients, self.parameters, strict=True)
        ]
        counts = [self.count.add_(1)] * len(shaped)
        torch._fused_adamw_(self.parameters, shaped, self.means, self.squares, [], counts, **self._options)  # type: ignore[call-overload]

    def state(self) -> dict[str, Tensor]:
        """Its own tensors, under the names that `torch.optim` gives them."""
        return {
            f"{index}/{name}": tensor
            for index, (mean, square) in enumerate(zip(self.means, self.squares, strict=True))
            for name, tensor in {"step": self.count, "exp_avg": mean, "exp_avg_sq": square}.items()
        }
