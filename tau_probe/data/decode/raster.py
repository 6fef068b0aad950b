"""Measured values of any depth and band count, and how they become an 8-bit picture."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from tau_probe.core.arguments import argument
from tau_probe.core.errors import ImageError

MAX_PIXELS = 160_000_000  # a bound on memory, a little under the size that Pillow refuses
MAX_PAGES = 100_000  # a bound on time and memory, as a damaged file can claim any number
# How far float data may lie outside a full scale, as shares of it. At a sharp corner, a bicubic
# resize overshoots by up to 0.45, but it takes few pixels that far.
_MAX_OVERSHOOT = 0.5
_MAX_MEAN_OVERSHOOT = 0.05

Window = tuple[float, float]  # the values shown as black and as white
Bands = tuple[int, ...]  # one or three, counted from 1


@dataclass
class Raster:
    values: np.ndarray  # [height, width, bands]
    own_bands: Bands | None  # those that the file declares to be its grey, or its RGB
    alpha: bool = False  # whether the band after those is opacity
    no_data: float | None = None
    own_view: Callable[[], np.ndarray] | None = None  # 8-bit levels, as the file asks to be shown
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
    unpacked_bytes: int = 0  # given where the sides do not bound it, as with a TIFF's many bands


@dataclass(frozen=True)
class Pages:
    """The images of one file. Several threads may take them at once."""

    count: int
    page: Callable[[int], Undecoded]

    @classmethod
    def of(cls, only: Undecoded) -> "Pages":
        return cls(1, lambda _: only)


def too_many_pages() -> ImageError:
    return ImageError(f"over the limit of {MAX_PAGES:,} pages or frames a file")


def to_picture(
    raster: Raster, window: Window | None, bands: Bands | None, trim: bool
) -> Image.Image:
    """`window` applies to values of more than 8 bits. Without one, the image sets its own.

    With `trim` and a window, the outer rows and columns that hold no data are cut off.
    """
    if raster.own_view and (window is None or not raster.is_deep):
        raster = Raster.of(raster.own_view())
    if trim and window and raster.is_deep:
        raster = _trimmed(raster, raster.measured(raster.chosen(bands)))
    values = raster.chosen(bands)
    if raster.is_deep:
        values = _levels(values, raster.measured(values), window)
    picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if raster.alpha and raster.own_bands and not bands:
        opacity = raster.values[..., len(raster.own_bands)]
        opaque = _full_scale(np.array([0, opacity.max()], opacity.dtype))
        picture.putalpha(Image.fromarray(scaled(opacity, opaque)))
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
    if window is None:
        known = values if measured.all() else values[measured]
        levels = scaled(values, _full_scale(known))
        levels[~measured] = 0
        return levels
    return _filled(scaled(values, window), measured)


def pixel_scale(values: np.ndarray) -> int | None:
    """1 or 255, if these are float pixels from 0 to that, apart from what a resize overshoots."""
    if values.dtype.kind != "f" or not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    for white in (1, 255):
        overshoot = max(-low, high - white) / white
        if overshoot <= _MAX_MEAN_OVERSHOOT:
            return white
        if overshoot <= _MAX_OVERSHOOT:
            outside = np.abs(values - values.clip(0, white))
            if outside.mean(dtype=np.float64) <= _MAX_MEAN_OVERSHOOT * white:
                return white
    return None


def _full_scale(values: np.ndarray) -> Window:
    """White is the smallest usual full scale that holds every value; other data is stretched."""
    if scale := pixel_scale(values):
        return 0, scale
    low, high = float(values.min()), float(values.max())
    slack = _MAX_MEAN_OVERSHOOT if values.dtype.kind == "f" else 0
    for white in (255, 4095, 65535):
        if -slack * white <= low and high <= white * (1 + slack):
            return 0, white
    return low, high


def scaled(values: np.ndarray, window: Window) -> np.ndarray:
    """As 8-bit levels."""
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
