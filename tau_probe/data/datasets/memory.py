"""Images that a Python caller already holds: bytes, PIL images, arrays and tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from tau_probe.core.errors import TauProbeError
from tau_probe.data.decode import array
from tau_probe.data.decode.pillow import is_whole_stack
from tau_probe.data.decode.raster import pixel_scale
from tau_probe.data.items import Item

_CHANNELS = (1, 3, 4)
_LARGEST_NORMALISED = 8  # No usual mean and deviation take a pixel further from 0.
_WHOLE_STACK = (
    "a PIL image of several pages or frames: pass its file's path, or a `.copy()` of each frame"
)
IN_MEMORY = (bytes, bytearray, memoryview, Image.Image, np.ndarray, Tensor)


@dataclass(frozen=True)
class HeldImages:
    """Images in memory, which become items only as they are read."""

    count: int | None
    items: Callable[[], Iterator[Item]]

    def __iter__(self) -> Iterator[Item]:
        return self.items()


def held_images(value: Any) -> HeldImages:
    count = len(value) if getattr(value, "ndim", 0) == 4 else 1
    return HeldImages(count, lambda: map(held_item, contents(value)))


def held_item(content: bytes | Image.Image) -> Item:
    if isinstance(content, Image.Image) and is_whole_stack(content):
        return Item(error=_WHOLE_STACK)
    return Item(content=content)


def contents(value: Any) -> Iterator[bytes | Image.Image]:
    """One image, or each of a batch."""
    if isinstance(value, Image.Image):
        yield value
    elif isinstance(value, np.ndarray | Tensor):
        yield from map(array_content, channels_last(value))
    else:
        yield bytes(value)


def channels_last(value: np.ndarray | Tensor) -> np.ndarray:
    """An image or a batch as [N, H, W, C]."""
    is_tensor = isinstance(value, Tensor)
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    values = value[..., None] if value.ndim == 2 else value
    batch = values[None] if values.ndim == 3 else values
    usual = batch.ndim == 4 and (batch.shape[1] in _CHANNELS or batch.shape[3] in _CHANNELS)
    if value.dtype.kind not in "uif" or not (usual or value.ndim == 4):
        raise TauProbeError(
            "Image arrays must be numbers shaped [H, W], or [H, W, C] or [C, H, W] with 1, 3 or 4 "
            f"channels, or a batch with a channel axis, not {value.dtype} {list(value.shape)}."
        )
    first, last = batch.shape[1], batch.shape[3]
    if first in _CHANNELS and last in _CHANNELS:  # Each library's own convention decides.
        channels_first = is_tensor and value.ndim > 2
    elif usual:
        channels_first = first in _CHANNELS
    else:
        channels_first = first < last
    return batch.transpose(0, 2, 3, 1) if channels_first else batch


def array_content(pixels: np.ndarray) -> bytes | Image.Image:
    """[H, W, C] as a picture, or as measured values if it has more than 8 bits or 4 channels."""
    if pixels.dtype.kind == "f":
        pixels = _from_floats(pixels)
    elif pixels.dtype == np.int64 and pixels.size and pixels.min() >= 0 and pixels.max() <= 255:
        pixels = pixels.astype(np.uint8)  # NumPy's default type, not a deep one.
    if pixels.dtype == np.uint8 and pixels.shape[2] in _CHANNELS:
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return array.encoded(pixels)


def _from_floats(pixels: np.ndarray) -> np.ndarray:
    if not pixels.size or not np.isfinite(pixels).all():
        return pixels
    low, high = pixels.min(), pixels.max()
    if low >= 0 and high <= 1:
        levels = pixels * 255.0
        if np.abs(levels - levels.round()).max() < 0.01:  # 8-bit pixels, divided by 255
            return levels.round().astype(np.uint8)
    if pixels.shape[2] == 3 and max(-low, high) < _LARGEST_NORMALISED and pixel_scale(pixels) != 1:
        raise TauProbeError(
            f"These pixels run from {low:.2f} to {high:.2f}, so they look normalised. Pass "
            "uint8 pixels, or floats from 0 to 1: the probe resizes and normalises them itself."
        )
    return pixels
