"""Whether two small pictures show the same pixels, once a light crop is undone."""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

SIDE = 32  # pixels; 1 kB an image, so that those of a large set fit in memory
_COMPARED = 0.75  # the middle of the first picture, which a lightly cropped copy still shows
# Alignment goes from coarse to fine, with one Gauss-Newton step at each blur, in pixels.
_BLURS = (2.5, 2.5, 2.5, 1.2, 1.2, 1.2, 0.6, 0.6, 0.6)
_COARSE_STEPS = 3
_DETAIL = 2.0  # Anything smoother than this blur is lighting and background.
MAX_WARP = 0.3  # the most scale or shift, so that a different picture cannot be warped to match
_DAMPING = 0.01  # keeps the step finite where a picture is flat
_LAYOUT_POOLING = 4  # A coarse layout is 8 x 8, which a light crop hardly changes.
_LAYOUT_BLUR = 1.5  # as _DETAIL, in the layout's cells
_PICTURES_AT_ONCE = 4096  # a bound on memory


def miniature(image: Image.Image) -> np.ndarray:
    """The picture in grey, uint8 [SIDE, SIDE]."""
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("L"))


def coarse_layouts(pictures: Tensor) -> Tensor:
    """Unit vectors of each picture's coarse layout, to find candidate pairs by."""
    parts = pictures.split(_PICTURES_AT_ONCE)
    coarse = torch.cat([F.avg_pool2d(part.float()[:, None], _LAYOUT_POOLING) for part in parts])
    return _unit(coarse[:, 0] - blurred(coarse[:, 0], _LAYOUT_BLUR))


def mismatch(first: Tensor, second: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """1 minus the correlation of each pair's fine detail, after aligning by scale and shift.

    The warps [P, 4] come too: the scale less 1, across and down, and then the shift. They take a
    place in the first picture, from -1 to 1, to its place in the second. The search can `start` at
    a warp that is nearly right, and then stays near it.
    """
    axis = _COMPARED * torch.linspace(-1, 1, round(_COMPARED * SIDE))
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), 2)
    warps = torch.zeros(4) if start is None else start
    scale, shift = warps.expand(len(first), 1, 1, 4).split(2, 3)

    def sampled(pictures: Tensor, where: Tensor) -> Tensor:
        where = where.expand(len(pictures), -1, -1, -1)
        return F.grid_sample(pictures[:, None], where, "bilinear", "border", False)[:, 0]

    def band_pass(pictures: Tensor, blur: float) -> Tensor:
        return blurred(pictures, blur) - blurred(pictures, _DETAIL + 2 * (blur - _BLURS[-1]))

    first, second = first.float(), second.float()
    for blur in _BLURS if start is None else _BLURS[_COARSE_STEPS:]:
        fixed = _unit(band_pass(sampled(first, grid), blur))
        moved = band_pass(sampled(second, grid * (1 + scale) + shift), blur)
        moved = _unit(moved).view_as(moved)
        down, across = torch.gradient(moved, spacing=float(axis[1] - axis[0]), dim=(1, 2))
        # By the scale across and down, and then by the shift across and down.
        derivatives = [across * grid[..., 0], down * grid[..., 1], across, down]
        jacobian = torch.stack(derivatives, 1).flatten(2)
        residual = (fixed - moved.flatten(1))[..., None]
        curvature = jacobian @ jacobian.mT + _DAMPING * torch.eye(4)
        step = torch.linalg.solve(curvature, jacobian @ residual).reshape(-1, 1, 1, 4)
        scale = (scale + step[..., :2]).clamp(-MAX_WARP, MAX_WARP)
        shift = (shift + step[..., 2:]).clamp(-MAX_WARP, MAX_WARP)
    aligned = _unit(band_pass(sampled(second, grid * (1 + scale) + shift), _BLURS[-1]))
    return 1 - (fixed * aligned).sum(1), torch.cat([scale, shift], 3).flatten(1)


def blurred(pictures: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of the last two dimensions."""
    height, width = pictures.shape[-2:]
    return _gaussian(height, sigma) @ pictures @ _gaussian(width, sigma).T


@lru_cache(64)
def _gaussian(length: int, sigma: float) -> Tensor:
    places = torch.arange(length)
    weights = (-((places[:, None] - places) ** 2) / (2 * sigma**2)).softmax(1)
    return F.threshold(weights, 1e-9, 0)  # Subnormal numbers are very slow to multiply.


def _unit(pictures: Tensor) -> Tensor:
    flat = pictures.flatten(1)
    return F.normalize(flat - flat.mean(1, keepdim=True), eps=1e-2)
