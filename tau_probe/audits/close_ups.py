"""Whether two pictures that look alike when small also agree in every part.

Under a fixed camera, or on a plain background, different images share nearly all their pixels. A
copy differs from its original a little everywhere, and they differ a lot in one place.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from .pictures import MAX_WARP, blurred

SIDE = 256  # pixels, of the longer side
# Sides, and the Gauss-Newton steps at each. Most pairs that differ already do so at the first.
_LEVELS = ((64, 3), (128, 1), (SIDE, 1))
_BLURRED = 0.8  # of the other picture's sharpness
_MAX_SOFTENING = 1.5  # pixels of blur, at SIDE. More would hide what tells small objects apart.
_SMALLEST = 8  # pixels; a smaller picture is enlarged
_BORDER = 2  # pixels that are left out, as resampling blurs a crop's edge into them

# The most that a copy differs by, of 255, and the blurs in pixels. JPEG keeps less of the colour.
_LUMA_LIMIT, _LUMA_BLUR = 14, 1.0
_CHROMA_LIMIT, _CHROMA_BLUR = 25, 2.5
_EDGE_ALLOWANCE = 0.1  # of the contrast nearby, for what resampling does to an edge
_CLIPPING_ALLOWANCE = 0.5  # more, times the gain: an edge against white brightens on one side only
_EDGE_WINDOW = 5
_EARLY_MARGIN = 2  # times the limits, before the last level

# Bounds on a change of brightness, so that a dark object cannot be toned into a light one.
_MAX_GAIN, _MAX_OFFSET = 0.6, 45
_CLIPPED = 245
_WHITE_BLUR = 1.5
_TONE_STEPS = 2
_LUMA = torch.tensor([0.299, 0.587, 0.114])


def agree(first: Tensor, second: Tensor, warp: Tensor) -> bool:
    """The pictures are RGB [3, height, width], and `warp` is theirs from `pictures.mismatch`."""
    for side, steps in _LEVELS:
        fixed, moving = _at_one_scale(first, second, warp, side)
        warp = _refined(fixed, moving, warp, steps)
        moved, inside = _warped(moving, warp, _grid(fixed))
        is_last = side == SIDE or max(fixed.shape) < side
        margin = 1 if is_last else _EARLY_MARGIN
        if all(
            _differ(*_toned(*pair, inside), inside, margin)
            for pair in _as_given_and_equally_sharp(fixed, moved, _MAX_SOFTENING * side / SIDE)
        ):
            return False
        if is_last:
            break
    return True


def _as_given_and_equally_sharp(
    first: Tensor, second: Tensor, most_blur: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """A thumbnail that was enlarged again has its original's size, but not its detail."""
    yield first, second
    of_first, of_second = _sharpness(first), _sharpness(second)
    soft, sharp = (first, second) if of_first <= of_second else (second, first)
    wanted, most = sorted((of_first, of_second))
    if wanted < _BLURRED * most:
        softened = (blurred(sharp, share * most_blur) for share in (1 / 3, 2 / 3, 1))
        yield soft, min(softened, key=lambda picture: abs(_sharpness(picture) - wanted))


def _sharpness(picture: Tensor) -> float:
    """Fine detail as a share of coarser detail, which no change of brightness alters."""
    grey = _luma(picture)
    fine, coarse = ((grey - blurred(grey, sigma)).abs().mean() for sigma in (0.7, 3.0))
    return float(fine / (coarse + 1e-3))


def _at_one_scale(first: Tensor, second: Tensor, warp: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Both with the detail of the coarser one, and the first at most `side` pixels long."""
    scale = 1 + warp[:2].flip(0)
    size = torch.minimum(torch.tensor(first.shape[1:]), torch.tensor(second.shape[1:]) * scale)
    size = size * min(1, side / float(size.max()))

    def resized(picture: Tensor, size: Tensor) -> Tensor:
        whole = size.round().clamp(min=_SMALLEST).long().tolist()
        return F.interpolate(picture[None], whole, mode="bilinear", antialias=True)[0]

    return resized(first, size), resized(second, size / scale)


def _grid(picture: Tensor) -> Tensor:
    return F.affine_grid(torch.eye(2, 3)[None], [1, *picture.shape], align_corners=False)[0]


def _warped(picture: Tensor, warp: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The picture on the other's grid, and a mask of where the two overlap."""
    where = grid * (1 + warp[:2]) + warp[2:]
    edge = 1 - 2 * _BORDER / torch.tensor([grid.shape[1], grid.shape[0]])
    inside = (torch.maximum(where.abs(), grid.abs()) < edge).all(2)
    return F.grid_sample(picture[None], where[None], "bicubic", "border", False)[0], inside


def _refined(fixed: Tensor, moving: Tensor, warp: Tensor, steps: int) -> Tensor:
    grid = _grid(fixed)
    fixed, moving = blurred(_luma(fixed), _LUMA_BLUR), blurred(_luma(moving), _LUMA_BLUR)
    tone = fixed - 128
    for _ in range(steps):
        (moved,), inside = _warped(moving[None], warp, grid)
        down, across = torch.gradient(moved, spacing=[2 / length for length in moved.shape])
        # By the warp's four numbers, and then by a tone curve, which must not pass for a move.
        derivatives = [across * grid[..., 0], down * grid[..., 1], across, down]
        derivatives += [torch.ones_like(tone), tone, tone.square() / 128]
        jacobian = (torch.stack(derivatives) * inside).flatten(1)
        step = _least_squares(jacobian, (fixed - moved).flatten())[:4]
        warp = (warp + step * (1 + warp[:2]).repeat(2)).clamp(-MAX_WARP, MAX_WARP)
    return warp


def _toned(first: Tensor, second: Tensor, inside: Tensor) -> tuple[Tensor, Tensor, float]:
    """The darker picture, brightened to match; the other; and the gain. All channels share one gain
    and offset, as a red part is no copy of the same part in green.
    """
    dark, light = sorted((first, second), key=lambda picture: float((picture * inside).sum()))
    given, wanted = (blurred(picture, _LUMA_BLUR).flatten() for picture in (dark, light))
    # White says only that a value is at least that, and the pixels beside it are mixed with it.
    whiteness = blurred((light >= _CLIPPED).float(), _WHITE_BLUR)
    used, is_white = ((inside & mask).flatten() for mask in (whiteness < 0.05, whiteness > 0.95))
    for _ in range(_TONE_STEPS):
        terms = torch.stack([given, torch.ones_like(given)]) * used
        gain, offset = _least_squares(terms, wanted - given)
        gain, offset = gain.clamp(-_MAX_GAIN, _MAX_GAIN), offset.clamp(-_MAX_OFFSET, _MAX_OFFSET)
        used = used | (is_white & (given * (1 + gain) + offset < _CLIPPED))
    return (dark * (1 + gain) + offset).clamp(0, 255), light, float(gain)


def _differ(first: Tensor, second: Tensor, gain: float, inside: Tensor, margin: float) -> bool:
    colour = blurred(first - second, _CHROMA_BLUR)
    if ((colour - _luma(colour)).abs() * inside).max() > margin * _CHROMA_LIMIT:
        return True
    difference = blurred(_luma(first - second), _LUMA_BLUR).abs() * inside
    if difference.max() <= margin * _LUMA_LIMIT:
        return False
    mean = blurred(_luma(first + second) / 2, _LUMA_BLUR)
    extremes = F.max_pool2d(torch.stack([mean, -mean]), _EDGE_WINDOW, 1, _EDGE_WINDOW // 2)
    allowance = _EDGE_ALLOWANCE + _CLIPPING_ALLOWANCE * abs(gain)
    return bool((difference - allowance * extremes.sum(0)).max() > margin * _LUMA_LIMIT)


def _least_squares(terms: Tensor, wanted: Tensor) -> Tensor:
    """The weights of the rows of `terms`. Damping keeps them finite where a picture is flat."""
    gram = (terms @ terms.T).double()
    gram += torch.diag(1 + 1e-4 * gram.diag())
    weights: Tensor = torch.linalg.solve(gram, (terms @ wanted).double())
    return weights.float()


def _luma(picture: Tensor) -> Tensor:
    return torch.tensordot(_LUMA, picture, 1)
