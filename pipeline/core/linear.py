"""Linear layers that train through oneDNN on x86 CPUs, where torch's default (MKL) can be half as fast."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_WORTHWHILE = 2_000_000  # Multiplications. Below this, oneDNN's set-up costs more than it saves.
HAS_BFLOAT16 = _AVAILABLE and torch.cpu._is_avx512_bf16_supported()
_WIDE = 256


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), gradient = ctx.saved_tensors, outer[0]
        rows = gradient.flatten(0, -2)
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            _product(gradient, weight.t()) if of_x else None,
            _product(rows.t(), x.flatten(0, -2).t()) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def product(x: Tensor, weight: Tensor, bias: Tensor, *, training: bool) -> Tensor:
    """Outside training it is the plain operator, which can be exported."""
    if training and _AVAILABLE and x.is_cpu and x.numel() * len(weight) >= _WORTHWHILE:
        result: Tensor = (_OneDnnLinear.apply if torch.is_grad_enabled() else _product)(x, weight, bias)
        return result
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return product(input.float(), self.weight, self.bias, training=self.training)


class Hidden(Linear):
    """A wide one trains in bfloat16 on processors that have it.

    Weights and output layers keep float32, so a small advantage is not lost on top of a large value.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self.training and HAS_BFLOAT16 and input.is_cpu and self.out_features >= _WIDE:
            return nn.functional.linear(input.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16())
        return super().forward(input)
