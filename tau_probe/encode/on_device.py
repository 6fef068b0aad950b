"""Resizing decoded pictures on an accelerator, which Pillow on the host could not keep fed."""

from contextlib import suppress

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from tau_probe.backbones.preprocessing import Preprocessing

_MAX_PIXELS = 4_000_000  # Each decoding thread holds one picture on the device, in floats.


def resized(image: Image.Image, preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """`preprocessing(image)` on the device, uint8 [H, W, 3].

    It differs by a level or so, as Pillow also rounds and clips between the two axes.
    Pillow keeps the pictures that are cropped, padded or very large, and its other filters.
    """
    whole = preprocessing.mode == "area" or preprocessing.framing == "squash"
    filtered = preprocessing.interpolation in ("bilinear", "bicubic")
    with suppress(torch.OutOfMemoryError):  # The picture must not pass for an unreadable one.
        if whole and filtered and image.width * image.height <= _MAX_PIXELS:
            size = preprocessing.output_size(image.height, image.width)
            planes = _sent(np.array(image), device).permute(2, 0, 1)[None].float()
            planes = functional.interpolate(
                planes, size, mode=preprocessing.interpolation, antialias=True
            )
            return planes[0].permute(1, 2, 0).round().clamp(0, 255).to(torch.uint8)
        return _sent(np.array(preprocessing(image)), device)
    return torch.from_numpy(np.array(preprocessing(image)))


def _sent(pixels: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, so that the thread goes on decoding while the copy is made."""
    host = torch.from_numpy(pixels)
    return (
        host.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else host.to(device)
    )
