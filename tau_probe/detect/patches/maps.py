"""Heat maps. A map's peak is its image's score, so one threshold serves both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError
from tau_probe.core.patches import Patches, Size

TOP_PATCHES = 5  # More than one, so that a single noisy patch cannot set the score.
_BLUR = (0.17, 0.66, 0.17)  # a Gaussian with a standard deviation of about 0.6 patches
_BOX_LEVEL = 0.7  # A box bounds the values above this share of the way from the median to the peak.
_BOX_SIDE = 256  # Boxes are found on a map of at most this side: a bound on time.
_FAINTEST = 0.25  # how strongly a value just above the threshold is shown, so that it is visible


def top_patch_mean(distances: Tensor) -> Tensor:
    """The mean of the five largest of each grid, [N, h, w] to [N]."""
    flat = distances.flatten(1)
    return flat.topk(min(TOP_PATCHES, flat.shape[1])).values.mean(1)


def with_peaks(distances: Tensor, scores: Tensor) -> Tensor:
    """Positive distances [N, h, w], lightly blurred, and brought to a peak of `scores` [N].

    A map whose peak is too high is scaled down. One whose peak is too low is raised only around
    the peak, so that its ordinary parts stay as they were.
    """
    taps = torch.tensor(_BLUR, device=distances.device)
    padded = F.pad(distances[:, None], (1, 1, 1, 1), mode="replicate")
    maps = F.conv2d(padded, torch.outer(taps, taps)[None, None])[:, 0]
    score = scores[:, None, None]
    peak, mean = maps.amax((1, 2), keepdim=True), maps.mean((1, 2), keepdim=True)
    near_peak = (1 - (peak - maps) / (peak - mean).clamp(min=1e-12)).clamp(min=0).square()
    lowered = maps * (score / peak).clamp(max=1)
    scaled = lowered + (score - peak).clamp(min=0) * near_peak
    return torch.where(maps == peak, score, scaled.minimum(score))  # Exact, despite rounding.


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """[N, h, w] at `size`, with the same peaks, which interpolation alone would lower."""
    large = F.interpolate(maps[:, None], size, mode="bilinear")[:, 0]
    return large / large.amax((1, 2), keepdim=True) * maps.amax((1, 2), keepdim=True)


@dataclass(frozen=True, eq=False)
class Heat:
    """One image's map at the patches' resolution. `threshold` is None where there is none."""

    grid: np.ndarray
    size: Size
    threshold: float | None

    def at(self, size: Size) -> np.ndarray:
        return resized(torch.from_numpy(self.grid)[None], size)[0].numpy()

    def within(self, side: int) -> np.ndarray:
        """The map with no more pixels than a square of `side`."""
        scale = min(1, side / (self.size[0] * self.size[1]) ** 0.5)
        return self.at((max(1, round(self.size[0] * scale)), max(1, round(self.size[1] * scale))))

    def shown(self, values: np.ndarray) -> np.ndarray:
        """How strongly to show each of `values`, 0 to 1: not at all up to the threshold."""
        floor = self._region_floor() if self.threshold is None else self.threshold
        rising = (values - floor) / max(float(self.grid.max()) - floor, 1e-12)
        return np.where(values > floor, _FAINTEST + (1 - _FAINTEST) * rising.clip(0, 1), 0)

    def box(self) -> list[int] | None:
        """Left, top, right and bottom of the region around the peak; None if it is not flagged."""
        from scipy import ndimage

        if self.threshold is not None and self.grid.max() <= self.threshold:
            return None
        values = self.within(_BOX_SIDE)
        regions, _ = ndimage.label(values >= min(self._region_floor(), values.max()))
        rows, columns = ndimage.find_objects(regions)[regions.flat[values.argmax()] - 1]
        height, width = self.size
        map_height, map_width = values.shape
        return [
            math.floor(columns.start * width / map_width),
            math.floor(rows.start * height / map_height),
            math.ceil(columns.stop * width / map_width),
            math.ceil(rows.stop * height / map_height),
        ]

    def _region_floor(self) -> float:
        median = float(np.median(self.grid))
        return median + _BOX_LEVEL * (float(self.grid.max()) - median)


def heats(maps: Any, thresholds: Tensor) -> list[Heat | None]:
    """`Verdicts.map` as a column of `Scores`. A threshold is NaN where there is none."""
    if not isinstance(maps, Patches):
        return [None] * len(maps)
    return [
        Heat(maps.grid(row)[..., 0].numpy(), maps.sizes[row], None if math.isnan(level) else level)
        for row, level in enumerate(thresholds.tolist())
    ]


class Maps(Sequence[np.ndarray]):
    """A float32 array [height, width] for each image, made when it is asked for."""

    def __init__(self, column: Sequence[Heat | None], errors: Sequence[str]) -> None:
        self._column, self._errors = column, errors

    def __len__(self) -> int:
        return len(self._column)

    @overload
    def __getitem__(self, row: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, row: slice) -> "Maps": ...
    def __getitem__(self, row: int | slice) -> "np.ndarray | Maps":
        if isinstance(row, slice):
            return Maps(self._column[row], self._errors[row])
        heat = self._column[row]
        if heat is None:
            error = self._errors[row]
            raise TauProbeError(f"Image {row} has no map: {error}." if error else no_maps_message())
        return heat.at(heat.size)

    @property
    def threshold(self) -> np.ndarray:
        """The level above which each map is flagged, [N]; NaN where there is none."""
        levels = [heat.threshold if heat else None for heat in self._column]
        return np.array(levels, np.float32)


def no_maps_message() -> str:
    return (
        f"This probe gives no maps. Fit with {argument('inspect', True)}, or with `patch` or "
        "`patch-fre` as the first scorer."
    )
