"""Images that a Python caller already holds: bytes, PIL images, arrays and tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from tau_probe.core.errors import TauProbeError
from .items import Item

_CHANNELS = (1, 3, 4)
IN_MEMORY = (bytes, bytearray, memoryview, Image.Image, np.ndarray, Tensor)


def memory_items(value: Any) -> Iterator[Item]:
    if isinstance(value, Image.Image):
        yield Item("", content=value)
    elif isinstance(value, np.ndarray | Tensor):
        yield from (Item("", content=image) for image in _pictures(value))
    else:
        yield Item("", content=bytes(value))


def _pictures(value: np.ndarray | Tensor) -> Iterator[Image.Image]:
    if str(value.dtype).removeprefix("torch.") != "uint8":
        raise TauProbeError(
            f"Image arrays must be uint8 pixels, not {value.dtype}: the probe resizes and "
            "normalises them itself. For features, use fit_features or score_features."
        )
    is_tensor = isinstance(value, Tensor)
    array = value.cpu().numpy() if isinstance(value, Tensor) else value
    array = array[..., None] if array.ndim == 2 else array
    batch = array[None] if array.ndim == 3 else array
    if batch.ndim != 4 or not {batch.shape[1], batch.shape[3]} & set(_CHANNELS):
        raise TauProbeError(
            f"Image arrays must be [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels, or a "
            f"batch with a channel axis, not {list(value.shape)}."
        )
    # Where both axes could be the channels, each library's own convention decides.
    prefer_first = is_tensor and value.ndim > 2
    if batch.shape[1] in _CHANNELS and (prefer_first or batch.shape[3] not in _CHANNELS):
        batch = batch.transpose(0, 2, 3, 1)
    for pixels in batch:
        yield Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
