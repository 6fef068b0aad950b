"""`Preprocessing`'s resize and crop as tensor code, for any input size.

The runtimes' own resize operators each differ from Pillow's, enough to flip decisions. So each
axis is resampled by a matrix that holds Pillow's weights, with its rounding between the two.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tau_probe.backbones.preprocessing import MAX_ASPECT, Preprocessing


class Resize(nn.Module):
    """[N, H, W, 3] to float32 [N, height, width, 3], with whole values from 0 to 255.

    The input is uint8. If there is a window it is float32 instead: the values of the chosen bands.
    """

    fill: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.settings = preprocessing
        self.register_buffer("fill", torch.tensor(preprocessing.fill).float())

    def forward(self, image: Tensor) -> Tensor:
        if self.settings.window is not None:
            low, high = self.settings.window
            image = ((image - low) * (255 / (high - low))).nan_to_num().round().clamp(0, 255)
        size = self._size(image.shape[1], image.shape[2])
        # Sizes are tensors, not Python numbers, so that no branch is frozen into the graph.
        rows, columns = torch.arange(image.shape[1]), torch.arange(image.shape[2])
        height, width = self._resized(rows.max() + 1, columns.max() + 1, size)
        down, rows_inside = self._weights(rows, height, size[0])
        across, columns_inside = self._weights(columns, width, size[1])
        planes = _to_levels(image.permute(0, 3, 1, 2).float() @ across.T)
        resized = _to_levels(down @ planes).permute(0, 2, 3, 1)
        return torch.where((rows_inside[:, None] & columns_inside)[..., None], resized, self.fill)

    def _size(self, height: int, width: int) -> tuple[Any, Any]:
        """`Preprocessing.output_size`, in operations that a trace keeps symbolic."""
        settings = self.settings
        if settings.mode != "area":
            return settings.size
        area = settings.size[0] * settings.size[1]
        ratio = torch.sym_min(torch.sym_max(height / width, 1 / MAX_ASPECT), float(MAX_ASPECT))
        sides = (area * ratio) ** 0.5, (area / ratio) ** 0.5
        tall, wide = (torch.sym_max(1, math.trunc(s / settings.multiple + 0.5)) for s in sides)
        return tall * settings.multiple, wide * settings.multiple

    def _resized(
        self, height: Tensor, width: Tensor, size: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """`Preprocessing._resized`, in integer tensors."""
        tall, wide = size if self.settings.mode == "area" else self.settings.resize
        if self.settings.mode in ("squash", "area"):
            return torch.full_like(height, tall), torch.full_like(width, wide)
        is_wide = height * wide <= width * tall
        by_height = is_wide if self.settings.mode == "shortest" else ~is_wide
        target, side = torch.where(by_height, tall, wide), torch.where(by_height, height, width)
        # floor(each * target / side + rounding), with both halves of the fraction doubled.
        half = side * int(2 * self.settings.rounding)
        height, width = ((2 * each * target + half) // (2 * side) for each in (height, width))
        return height.clamp(min=1), width.clamp(min=1)

    def _weights(self, source: Tensor, length: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
        """[wanted, source] weights, and which of the outputs lie inside the picture."""
        spare, short = (length - wanted).clamp(min=0), (wanted - length).clamp(min=0)
        start = spare // 2 - short // 2
        if self.settings.round_crop:  # Python's `round` takes an odd margin's half to even.
            start = start + (spare % 2) * (spare // 2 % 2)
        places = torch.arange(wanted) + start
        scale = (source.max() + 1).float() / length.float()
        centres = (places.float()[:, None] + 0.5) * scale
        if self.settings.interpolation == "nearest":
            weights = (source.float() == centres.floor()).float()
        else:
            distance = ((source.float() + 0.5 - centres) / scale.clamp(min=1)).abs()
            weights = _kernel(self.settings.interpolation, distance)
        total = weights.sum(1, keepdim=True).clamp(min=1e-6)
        return weights / total, (places >= 0) & (places < length)


def graph_input(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """The input that `Resize` shows as these uint8 pixels. With a window, it is raw values."""
    if preprocessing.window is None:
        return pixels
    low, high = preprocessing.window
    return (low + pixels * ((high - low) / 255)).astype(np.float32)


def _kernel(name: str, x: Tensor) -> Tensor:
    """Pillow's filter at a distance of `x` pixels: bilinear, bicubic with a = -0.5, or Lanczos."""
    if name == "bilinear":
        return (1 - x).clamp(min=0)
    if name == "bicubic":
        near, far = (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4)
        return torch.where(x < 1, near, torch.where(x < 2, far, 0))
    angle = math.pi * x.clamp(min=1e-4)
    return torch.where(x < 3, 3 * angle.sin() * (angle / 3).sin() / angle.square(), 0)


def _to_levels(values: Tensor) -> Tensor:
    """Round to whole values from 0 to 255, with halves going up, as Pillow does."""
    return (values + 0.5).floor().clamp(0, 255)
