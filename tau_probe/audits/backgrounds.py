"""Candidate copies among images that share a background, as under a fixed camera.

There a crop changes an image's features and layout more than a change of subject does, so a cropped
copy is no neighbour of its original. It is one again once the background is aligned and taken away.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.clusters import connected_components
from tau_probe.core.duplicates import NeighbourGraph
from tau_probe.core.ranks import rows_by_group
from .pictures import SIDE, blurred, mismatch

_MIN_IMAGES = 6  # Among fewer, each is a candidate for most of the others already.
_CANDIDATES = 3
_SAMPLE = 500  # images for a median: a bound on time
_PICTURES_AT_ONCE = 256  # a bound on memory
_BLURS = (1.0, 3.0)  # in pixels. Finer detail is resampling, and coarser is lighting.
_MARGIN = SIDE // 8  # The rest survives a light crop, so it sets the brightness.
# A patterned background aligns in several ways, so each image is tried as a crop to each corner.
_STARTS = torch.tensor(
    [[0, 0, 0, 0], *([0.09, 0.09, x, y] for x in (-0.05, 0.05) for y in (-0.05, 0.05))]
)


def foreground_candidates(
    grey: Tensor, alike: Tensor, rows: Tensor, among: Tensor, generator: torch.Generator
) -> Tensor:
    """Pairs of one of `rows` and one of `among`. Chains of the pairs `alike` share a background."""
    found = [torch.empty(0, 2, dtype=torch.long)]
    is_row, is_among = torch.zeros(2, len(grey), dtype=torch.bool)
    is_row[rows], is_among[among] = True, True
    linked = alike.unique()
    for group in rows_by_group(connected_components(len(grey), alike)[linked]):
        members = linked[group]
        if len(members) >= _MIN_IMAGES:
            ours, theirs = (mask[members].nonzero()[:, 0] for mask in (is_row, is_among))
            unit = _foregrounds(grey[members])
            graph = NeighbourGraph(unit, ours, theirs, _CANDIDATES + 1, generator)
            found.append(members[graph.candidates(_CANDIDATES)])
    return torch.cat(found)


def _foregrounds(grey: Tensor) -> Tensor:
    """Unit vectors of what each miniature has that the median one lacks."""
    sample = grey[:: max(1, len(grey) // _SAMPLE)]
    template = sample.median(0).values
    background = _aligned(sample, template).nanmedian(0).values
    found = torch.empty(len(grey), SIDE * SIDE)
    for start in range(0, len(grey), _PICTURES_AT_ONCE):
        block = slice(start, start + _PICTURES_AT_ONCE)
        residual = (_aligned(grey[block], template) - background).nan_to_num()
        detail = blurred(residual, _BLURS[0]) - blurred(residual, _BLURS[1])
        found[block] = F.normalize(detail.flatten(1))
    return found


def _aligned(grey: Tensor, template: Tensor) -> Tensor:
    """The miniatures in the template's frame, at one brightness, and NaN where they are cut off."""
    tries = [mismatch(template.expand_as(grey), grey, start) for start in _STARTS]
    mismatches, warps = (torch.stack(each) for each in zip(*tries, strict=True))
    warp = warps[mismatches.argmin(0), torch.arange(len(grey)), None, None]
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, SIDE, SIDE], align_corners=False)
    where = grid * (1 + warp[..., :2]) + warp[..., 2:]
    moved = F.grid_sample(grey.float()[:, None], where, "bicubic", "border", False)[:, 0]
    spread, mean = torch.std_mean(
        moved[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN], (1, 2), keepdim=True
    )
    return ((moved - mean) / (spread + 1)).masked_fill(
        (where.abs() > 1 - 1 / SIDE).any(3), torch.nan
    )
