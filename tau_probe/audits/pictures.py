"""Whether two small pictures show the same pixels, once a light crop is undone."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

SIDE = 32
_COMPARED = 0.75  # the middle of the first picture, which a lightly cropped copy still shows
_BLURS = (2.5, 2.5, 2.5, 1.2, 1.2, 1.2, 0.6, 0.6, 0.6)  # one Gauss-Newton step at each
_DETAIL = 2.0  # Anything smoother than this blur is lighting and background.
_FARTHEST = 0.3


def miniature(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """The picture in grey, uint8 [SIDE, SIDE], and its mean chroma [2]."""
    small = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr"))
    return small[..., 0], small[..., 1:].mean((0, 1))


def sketches(pictures: Tensor) -> Tensor:
    """Unit vectors of the coarse layout, to find likely pairs by."""
    coarse = torch.cat([F.avg_pool2d(part[:, None].float(), 4) for part in pictures.split(4096)])
    return _unit(coarse[:, 0] - _blurred(coarse[:, 0], 1.5))


def mismatch(first: Tensor, second: Tensor) -> Tensor:
    """1 less the correlation of each pair's fine detail, after aligning by scale and shift."""
    axis = _COMPARED * torch.linspace(-1, 1, round(_COMPARED * SIDE))
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), 2)
    scale, shift = torch.zeros(2, len(first), 1, 1, 2)

    def seen(pictures: Tensor, where: Tensor) -> Tensor:
        where = where.expand(len(pictures), -1, -1, -1)
        return F.grid_sample(pictures[:, None], where, "bilinear", "border", False)[:, 0]

    def band(pictures: Tensor, blur: float) -> Tensor:
        return _blurred(pictures, blur) - _blurred(pictures, _DETAIL + 2 * (blur - _BLURS[-1]))

    first, second = first.float(), second.float()
    for blur in _BLURS:
        fixed = _unit(band(seen(first, grid), blur))
        moved = band(seen(second, grid * (1 + scale) + shift), blur)
        moved = _unit(moved).view_as(moved)
        down, across = torch.gradient(moved, spacing=float(axis[1] - axis[0]), dim=(1, 2))
        slopes = torch.stack([across * grid[..., 0], down * grid[..., 1], across, down], 1)
        slopes = slopes.flatten(2)
        pull = slopes @ (fixed - moved.flatten(1))[..., None]
        step = torch.linalg.solve(slopes @ slopes.mT + 0.01 * torch.eye(4), pull)[
            :, None, None, :, 0
        ]
        scale = (scale + step[..., :2]).clamp(-_FARTHEST, _FARTHEST)
        shift = (shift + step[..., 2:]).clamp(-_FARTHEST, _FARTHEST)
    return 1 - (fixed * _unit(band(seen(second, grid * (1 + scale) + shift), blur))).sum(1)


def _blurred(pictures: Tensor, sigma: float) -> Tensor:
    places = torch.arange(pictures.shape[-1])
    weights = (-((places[:, None] - places) ** 2) / (2 * sigma**2)).softmax(1)
    return weights @ pictures @ weights.T


def _unit(pictures: Tensor) -> Tensor:
    flat = pictures.flatten(1)
    return F.normalize(flat - flat.mean(1, keepdim=True), eps=1e-2)
