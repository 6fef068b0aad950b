"""Measured values of any depth and band count, and how they become an 8-bit picture."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from tau_probe.core.arguments import argument
from tau_probe.core.errors import ImageError

MAX_PIXELS = 160_000_000  # a bound on memory, a little under the size that Pillow refuses
_FLOAT_OVERSHOOT = 0.05  # Resampling leaves float data a little outside its range.

Window = tuple[float, float]  # the values shown as black and as white
Bands = tuple[int, ...]  # one or three, counted from 1


@dataclass
class Raster:
    values: np.ndarray  # [height, width, bands]
    own_bands: Bands | None  # those that the file declares to be its grey, or its RGB
    alpha: bool = False  # whether the band after those is opacity
    no_data: float | None = None
    own_window: Window | None = None
    orientation: int = 1  # as in EXIF

    @classmethod
    def of(cls, values: np.ndarray) -> "Raster":
        """Grey or RGB, with or without alpha, as the number of bands suggests."""
        values = np.atleast_3d(values)
        count = values.shape[2]
        own_bands = {1: (1,), 2: (1,), 3: (1, 2, 3), 4: (1, 2, 3)}.get(count)
        return cls(values, own_bands, alpha=count in (2, 4))

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    def chosen(self, bands: Bands | None) -> np.ndarray:
        """The values of `bands`, or by default of the file's own grey or RGB."""
        count, wanted = self.values.shape[2], bands or self.own_bands
        if wanted is None:
            raise ImageError(
                f"{count} bands, and none is declared as grey or RGB: choose one or three when "
                f"you fit, such as {argument('bands', (3, 2, 1))}"
            )
        if max(wanted) > count:
            raise ImageError(
                f"{argument('bands')} asks for band {max(wanted)}, but the image has {count}"
            )
        return np.take(self.values, [band - 1 for band in wanted], axis=2)

    def measured(self, values: np.ndarray) -> np.ndarray:
        """Which pixels of `chosen` values hold data."""
        missing = ~np.isfinite(values).all(2)
        if self.no_data is not None:
            missing |= (values == self.no_data).all(2)
        return ~missing


@dataclass(frozen=True)
class Undecoded:
    """An image whose header has been read, so that its size can be refused before the work."""

    width: int
    height: int
    load: Callable[[], Image.Image | Raster]
    may_be_deep: bool = True


def to_picture(
    raster: Raster, window: Window | None, bands: Bands | None, trim: bool
) -> Image.Image:
    """`window` applies to values of more than 8 bits. Without one, the image sets its own.

    With `trim` and a window, the outer rows and columns that hold no data are cut off.
    """
    if trim and window and raster.is_deep:
        raster = _trimmed(raster, raster.measured(raster.chosen(bands)))
    values = raster.chosen(bands)
    if window is None or not raster.is_deep:
        window = raster.own_window
    if window or raster.is_deep:
        values = _levels(values, raster.measured(values), window)
    picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if raster.alpha and raster.own_bands and not bands:
        opacity = raster.values[..., len(raster.own_bands)].astype(np.float32)
        opaque = _full_scale(0, float(opacity.max()), raster.values.dtype.kind == "f")
        picture.putalpha(Image.fromarray(_scaled(opacity, opaque)))
    return picture


def _trimmed(raster: Raster, measured: np.ndarray) -> Raster:
    if not measured.any():
        return raster
    rows, columns = (np.flatnonzero(measured.any(axis)) for axis in (1, 0))
    return replace(
        raster, values=raster.values[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    )


def _levels(values: np.ndarray, measured: np.ndarray, window: Window | None) -> np.ndarray:
    if not measured.any():
        raise ImageError("every pixel is NaN or the no-data value")
    floating = values.dtype.kind == "f"
    if window is None:
        known = values if measured.all() else values[measured]
        levels = _scaled(values, _full_scale(float(known.min()), float(known.max()), floating))
        levels[~measured] = 0
        return levels
    return _filled(_scaled(values, window), measured)


def _full_scale(low: float, high: float, floating: bool) -> Window:
    """White is the smallest usual full scale that holds every value; other data is stretched."""
    scales = (1, 255, 4095, 65535) if floating else (255, 4095, 65535)
    slack = _FLOAT_OVERSHOOT if floating else 0
    for white in scales:
        if -slack * white <= low and high <= white * (1 + slack):
            return 0, white
    return low, high


def _scaled(values: np.ndarray, window: Window) -> np.ndarray:
    low, high = window
    with np.errstate(over="ignore"):  # The largest float is a common no-data value.
        levels = values.astype(np.float32)
        levels -= low
        levels *= 255 / ((high - low) or 1)
    np.nan_to_num(levels, copy=False)
    return levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)


def _filled(levels: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Mirror the data into the gaps. A flat fill would itself score as unfamiliar."""
    if measured.all():
        return levels
    from scipy.ndimage import distance_transform_edt

    nearest = distance_transform_edt(~measured, return_distances=False, return_indices=True)
    gaps = np.nonzero(~measured)
    edge = np.array([axis[gaps] for axis in nearest])
    mirrored = (2 * edge - gaps).clip(0, np.array(measured.shape)[:, None] - 1)
    # Where the mirror image is itself a gap, take the nearest measured pixel.
    sources = np.where(measured[tuple(mirrored)], mirrored, edge)
    levels[gaps] = levels[tuple(sources)]
    return levels
