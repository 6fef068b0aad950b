"""Random views of a whole batch at once, on its device. Images are [B, 3, H, W] in [0, 1]."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))
_BLUR_REACH = 6  # pixels: three times the widest standard deviation

Draw = Callable[[float, float], Tensor]  # one uniform number for each image


def augment(
    images: Tensor,
    kind: str,
    flip: bool,
    generator: torch.Generator | None = None,
    size: tuple[int, int] | None = None,
) -> Tensor:
    """`crop` shifts by up to an eighth, and `crop-grey` also greys.

    `simclr` is SimCLR's set, and `simclr-sharp` is that without the blur.
    """

    def uniform(low: float, high: float) -> Tensor:
        return images.new_empty(len(images)).uniform_(low, high, generator=generator)

    def sometimes(chance: float, changed: Tensor) -> Tensor:
        return torch.where((uniform(0, 1) < chance)[:, None, None, None], changed, images)

    strong = kind.startswith("simclr")
    images = _warp(images, uniform, size or images.shape[2:], resize=strong, flip=flip)
    if strong:
        images = sometimes(0.8, _jitter(images, uniform))
    if kind != "crop":
        images = sometimes(0.2, _grey(images))
    return sometimes(0.5, _blur(images, uniform)) if kind == "simclr" else images


def _warp(
    images: Tensor, uniform: Draw, size: Sequence[int], *, resize: bool, flip: bool
) -> Tensor:
    """With `resize`, a random crop of 20% to 100% of the area. Otherwise a shift, padded black."""
    affine = images.new_zeros(len(images), 2, 3)
    area, stretch = uniform(0.2, 1), uniform(-1, 1) * math.log(4 / 3)
    height, width = images.shape[2:]
    for axis, side, sign in ((0, width, 1), (1, height, -1)):  # One grows as the other shrinks.
        if resize:
            extent = (area * (sign * stretch).exp()).sqrt().clamp(max=1)
            affine[:, axis, axis], affine[:, axis, 2] = extent, uniform(-1, 1) * (1 - extent)
        else:
            pixels = uniform(-(side // 8), side // 8 + 1).floor()
            affine[:, axis, axis].fill_(1)
            affine[:, axis, 2] = 2 * pixels / side
    if flip:
        affine[:, 0, 0] *= torch.where(uniform(0, 1) < 0.5, -1, 1)
    grid = F.affine_grid(affine, [len(images), 3, *size], align_corners=False)
    mode, padding = ("bilinear", "border") if resize else ("nearest", "zeros")
    return F.grid_sample(images, grid, mode, padding, align_corners=False)


@cache
def _colour_spaces(device: torch.device) -> tuple[Tensor, Tensor]:
    """RGB to YIQ, and back. Copying them to a GPU at each step would make the host wait."""
    with torch.inference_mode(False):
        to_yiq = torch.tensor(_TO_YIQ)
        return to_yiq.to(device), to_yiq.inverse().to(device)


def _grey(images: Tensor) -> Tensor:
    luma = _colour_spaces(images.device)[0][0]
    return (images * luma[:, None, None]).sum(1, keepdim=True)


def _jitter(images: Tensor, uniform: Draw) -> Tensor:
    """Brightness, contrast and saturation by up to 40%, and hue by a tenth of a turn."""
    brightness, contrast = (uniform(0.6, 1.4)[:, None, None, None] for _ in range(2))
    images = (images * brightness).clamp_(0, 1)
    images = torch.lerp(_grey(images).mean((2, 3), keepdim=True), images, contrast).clamp_(0, 1)
    # In YIQ, saturation scales the two colour axes and hue turns them.
    saturation, angle = uniform(0.6, 1.4), uniform(-0.1, 0.1) * 2 * math.pi
    turn = torch.zeros(len(images), 3, 3, device=images.device)
    turn[:, 0, 0].fill_(1)
    turn[:, 1, 1] = turn[:, 2, 2] = saturation * angle.cos()
    turn[:, 2, 1] = saturation * angle.sin()
    turn[:, 1, 2] = -turn[:, 2, 1]
    to_yiq, to_rgb = _colour_spaces(images.device)
    colours = to_rgb @ turn @ to_yiq
    return (colours @ images.flatten(2)).view_as(images).clamp_(0, 1)


def _blur(images: Tensor, uniform: Draw) -> Tensor:
    """A Gaussian with a standard deviation of 0.1 to 2 pixels."""
    count, reach = len(images), _BLUR_REACH
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-0.5 * (offsets / uniform(0.1, 2)[:, None]) ** 2).softmax(1)
    kernels = kernels.repeat_interleave(3, dim=0)[:, None]
    planes = F.pad(images, [reach] * 4, "replicate").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, :, None], groups=3 * count)
    return F.conv2d(planes, kernels[..., None], groups=3 * count).view_as(images)
