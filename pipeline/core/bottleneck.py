"""The conditional entropy bottleneck of PI-SAC (arXiv:2007.12401), between Gaussians of unit variance."""

import torch
from torch import Tensor, nn

from pipeline.core.pixels import ENCODING


class GaussianHead(nn.Module):
    """Gives the mean. It ends in a batch norm, whose statistics come from the valid rows alone."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        output = nn.Linear(128, ENCODING)
        nn.init.normal_(output.weight, std=0.01)
        self.net = nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), output)
        self.gain, self.bias = nn.Parameter(torch.ones(ENCODING)), nn.Parameter(torch.zeros(ENCODING))

    def forward(self, inputs: Tensor, valid: Tensor) -> Tensor:
        h, share = self.net(inputs), valid / valid.sum().clamp(min=1)
        centred: Tensor = h - share @ h
        return centred * (share @ centred.square() + 1e-5).rsqrt() * self.gain + self.bias


def residual(z: Tensor, forward_mean: Tensor, backward_mean: Tensor) -> Tensor:  # [B]
    """`log e(z) - log b(z)`: what z keeps beyond the future."""
    return ((z - backward_mean).square() - (z - forward_mean).square()).sum(-1) / 2


def contrastive(z: Tensor, backward_mean: Tensor, valid: Tensor) -> Tensor:  # [B]
    """How well each z picks its own future among the valid ones: at most the log of their number."""
    logits = z @ backward_mean.T - backward_mean.square().sum(-1) / 2
    return torch.where(valid, logits, -1e9).log_softmax(1).diagonal() + valid.sum().clamp(min=1).log()


def bottleneck_loss(
    z: Tensor, forward_mean: Tensor, backward_means: tuple[Tensor, Tensor], valid: Tensor, beta: float, smoothing: float
) -> Tensor:
    near, far = (residual(z, forward_mean, mean) for mean in backward_means)
    each = beta * (near + smoothing * far) - contrastive(z, backward_means[0], valid)
    return torch.where(valid, each, 0.0).sum() / valid.sum().clamp(min=1)
