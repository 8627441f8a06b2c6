"""Pictures in logs and requests."""

import base64
import io
from typing import Any

import numpy as np

from .values import Array, RequestError


def read_picture(value: Any, shape: tuple[int, ...] | None = None) -> Array:
    """[C, H, W] bytes, from PNG or JPEG (as bytes or base64), or from nested arrays [H, W] or [H, W, C]."""
    from PIL import Image

    try:
        if isinstance(value, str | bytes | bytearray):
            data = base64.b64decode(value.rpartition(",")[2]) if isinstance(value, str) else value
            image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
            mode = {1: "L", 3: "RGB"}.get(shape[0]) if shape else None
            pixels = np.asarray(image.convert(mode or Image.getmodebase(image.mode).replace("P", "RGB")))
        else:
            pixels = _stacked(value)
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError):
        raise RequestError("a picture is missing or corrupt") from None
    if (
        pixels.ndim not in (2, 3)
        or pixels.dtype.kind not in "iuf"
        or not pixels.size
        or (pixels != pixels.clip(0, 255).round()).any()
    ):
        raise RequestError("a picture is missing, or is not an array of whole numbers from 0 to 255")
    pixels = np.atleast_3d(pixels).transpose(2, 0, 1).astype(np.uint8)
    if shape and pixels.shape != shape:
        found, wanted = (f"{w}x{h}x{c}" for c, h, w in (pixels.shape, shape))
        raise RequestError(f"a picture is {found} (width, height, channels), but the others are {wanted}")
    return pixels


def png(pixels: Array) -> bytes:
    """From [H, W] or [H, W, C] bytes."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, "PNG")
    return file.getvalue()


def _stacked(value: Any) -> Array:
    nested = isinstance(value, np.ndarray) and value.dtype == object  # As Arrow gives nested lists.
    return np.stack([_stacked(part) for part in value]) if nested else np.asarray(value)
