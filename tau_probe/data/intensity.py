"""Learning one intensity window from a sample of images."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tau_probe.core.errors import ImageError
from .decode.images import may_be_deep, summarise_if_deep
from .decode.raster import Bands, Raster, Window, pixel_scale
from .fetch import fetched_ahead, read_content
from .items import Item

_MIN_DEEP_SHARE = 0.1  # Fewer deep images than this are strays in an 8-bit data set.
_ALWAYS_8_BITS = re.compile(r"\.(jpe?g|webp|gif|bmp)$", re.IGNORECASE)
_MAX_PIXELS_PER_IMAGE = 1 << 18  # a bound on the time to sort them
_PIXEL_TAIL = 0.002  # the share of pixels left out at each end, for hot and dead pixels
_IMAGE_TAIL = 0.05  # the share of images left out at each end, for stray frames
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)  # floats, and 8, 10, 12, 14 and 16 bits
_OVERSHOOT = 0.05  # the share of a full scale by which values may lie outside it


class _Range(NamedTuple):
    low: float
    high: float
    declares_window: bool


def deep_items(sample: Sequence[Item]) -> list[Item]:
    """The images with more than 8 bits; none if they are rare."""
    undecided = (item for item in sample if not _ALWAYS_8_BITS.search(item.path))
    deep = list(filter(item_may_be_deep, fetched_ahead(undecided)))
    return deep if len(deep) >= _MIN_DEEP_SHARE * len(sample) else []


def item_may_be_deep(item: Item) -> bool:
    with suppress(ImageError):
        return may_be_deep(read_content(item))
    return False


def learn_window(items: Iterable[Item], bands: Bands | None) -> Window | None:
    """None if no image has more than 8 bits, or if most such images declare their own window."""
    ranges = []
    for item in items:
        with suppress(ImageError):  # The embedding pass reports it.
            content = read_content(item)
            ranges.append(summarise_if_deep(content, lambda raster: _range(raster, bands)))
    found = [each for each in ranges if each is not None]
    if 2 * sum(each.declares_window for each in found) >= len(found):
        return None
    low = np.quantile([each.low for each in found], _IMAGE_TAIL, method="nearest")
    high = np.quantile([each.high for each in found], 1 - _IMAGE_TAIL, method="nearest")
    return _rounded(float(low), float(high))


def _range(raster: Raster, bands: Bands | None) -> _Range | None:
    values = raster.chosen(bands)
    step = math.ceil(math.sqrt(values[..., 0].size / _MAX_PIXELS_PER_IMAGE))
    values = values[::step, ::step]
    known = values[raster.measured(values)]
    # Grey values beyond such a scale may be measurements, which the window must hold.
    if raster.own_bands == (1, 2, 3) and (white := pixel_scale(known)):
        known = known.clip(0, white)
    known = np.sort(known.astype(np.float64), axis=None)
    if not len(known):
        return None
    # An undeclared no-data value is one constant, far from everything that was measured.
    inner = known[(known > known[0]) & (known < known[-1])]
    if len(inner) > len(known) / 10:
        low, high = _ends(inner)
        near = known[(known >= low - (high - low)) & (known <= high + (high - low))]
        known = near if high > low else known
    return _Range(*_ends(known), raster.own_view is not None)


def _ends(ordered: np.ndarray) -> Window:
    tail = min(math.ceil(_PIXEL_TAIL * len(ordered)), (len(ordered) - 1) // 2)
    return float(ordered[tail]), float(ordered[-1 - tail])


def _rounded(low: float, high: float) -> Window:
    """Widen and round a range, so that two samples of one source tend to give the same window."""
    for scale in _FULL_SCALES:
        fits = low >= -_OVERSHOOT * scale and high <= (1 + _OVERSHOOT) * scale
        if fits and high - low > scale / 2:
            return 0.0, float(scale)
    width = high - low
    if not width:  # Every pixel has one value.
        width = abs(high) or 1
    margin = width / 8
    grid = 2.0 ** math.floor(math.log2(margin))
    bottom = math.floor((low - margin) / grid) * grid
    if low >= 0:
        bottom = max(bottom, 0.0)
    return bottom, math.ceil((high + margin) / grid) * grid
