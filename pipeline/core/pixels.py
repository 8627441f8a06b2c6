"""Pictures: frame stacks, the random shift, and PI-SAC's encoder (arXiv:2007.12401)."""

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.errors import require
from pipeline.schema import Array, Ending, Rows

ENCODING = 50
_CHANNELS = 32


def frame_stacks(rows: Rows, frames: int) -> Array:
    """[n, frames] The rows whose pictures make each row's observation, oldest first.

    An episode's first picture stands in for those before it.
    """
    row = np.arange(len(rows))
    first = np.maximum.accumulate(row * (np.roll(rows.ending, 1) != Ending.NONE))
    return np.maximum(row[:, None] + np.arange(1 - frames, 1), first[:, None])


def shifted(images: Tensor, offsets: Tensor, pad: int) -> Tensor:
    """Crops of [B, C, H, W] images, at [B, 2] offsets into a mirrored border that repeats the edge pixel."""
    for axis in (2, 3):
        size = images.shape[axis]
        place = (torch.arange(size, device=images.device) + offsets[:, axis - 2, None] - pad) % (2 * size)
        source = torch.minimum(place, 2 * size - 1 - place)[:, None].unsqueeze(5 - axis)
        images = images.gather(axis, source.expand_as(images))
    return images


def random_shift(images: Tensor, noise: Tensor, pad: int) -> Tensor:
    """`noise` [B, 2] is standard normal; each offset from 0 to `2 * pad` is equally likely."""
    return (
        shifted(images, (torch.special.ndtr(noise) * (2 * pad + 1)).long().clamp(max=2 * pad), pad) if pad else images
    )


class FilterResponseNorm(nn.Module):
    """arXiv:1911.09737."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain, self.bias, self.threshold = (nn.Parameter(torch.full((channels, 1, 1), x)) for x in (1.0, 0.0, 0.0))

    def forward(self, h: Tensor) -> Tensor:
        scale = self.gain * (h.square().mean((2, 3), keepdim=True) + 1e-6).rsqrt()
        return torch.addcmul(self.bias - self.threshold, h, scale).relu() + self.threshold


class PixelEncoder(nn.Module):
    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        require(min(height, width) >= 19, f"pisac needs pictures of at least 19x19 pixels, not {width}x{height}.")
        self.net = nn.Sequential()
        for inputs, stride in ((channels, 2), *[(_CHANNELS, 1)] * 3):
            self.net.extend([nn.Conv2d(inputs, _CHANNELS, 3, stride), FilterResponseNorm(_CHANNELS)])
            height, width = (height - 3) // stride + 1, (width - 3) // stride + 1
        self.net.extend([nn.Flatten(), nn.Linear(_CHANNELS * height * width, ENCODING), nn.LayerNorm(ENCODING)])

    def forward(self, pixels: Tensor) -> Tensor:  # [B, C, H, W] bytes to [B, ENCODING]
        encoding: Tensor = self.net(pixels.float() / 255)
        return encoding
