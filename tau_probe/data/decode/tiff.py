"""TIFF: through Pillow where that loses nothing, and otherwise through tifffile."""

import importlib.util
import io
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

import numpy as np
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from tau_probe.core.errors import ImageError
from . import camera_raw, pillow
from .extras import library
from .raster import Raster, Undecoded

_SUBFILE, _BITS, _PHOTOMETRIC, _DESCRIPTION, _MAKE, _ORIENTATION = 254, 258, 262, 270, 271, 274
_SAMPLES, _SUB_IMAGES, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 277, 330, 338, 339
_GDAL_NODATA, _DNG_VERSION = 42113, 50706
_RGB, _SENSOR_DATA, _COLOUR_MODELS = 2, (32803, 34892), (5, 6, 8)  # the last: CMYK, YCbCr, Lab
_REDUCED_OR_MASK, _ALPHA = 0b101, ((1,), (2,))
_PILLOWS_GREYS = {
    (12, 1),
    (16, 1),
    (16, 2),
    (32, 2),
    (32, 3),
}  # bits, and unsigned, signed or float
_CHANNELS_AS_PAGES = re.compile(r'(?:\nchannels=|SizeC=")(\d+)')  # ImageJ and OME
_MAX_UNPACKED_BYTES = 4 << 30
_MAX_DIRECTORIES = 1000


def recognises(head: bytes) -> bool:
    return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def has_more_pages(file: IO[bytes]) -> bool:
    """Overviews, masks and a microscope's channels are parts of one image, not pages."""
    directories = _directories(file)
    first = next(directories)
    full = (t for t in chain([first], directories) if not t.get(_SUBFILE, 0) & _REDUCED_OR_MASK)
    return not _is_camera_raw(first) and any(islice(full, _channel_pages(first), None))


def undecoded(data: bytes, side: int | None) -> Undecoded:
    tags = next(_directories(io.BytesIO(data)))
    if _is_camera_raw(tags):
        return camera_raw.undecoded(data, side)
    bits, kind = tags.get(_BITS, (1,))[0], tags.get(_SAMPLE_FORMAT, (1,))[0]
    samples, model = tags.get(_SAMPLES, 1), tags.get(_PHOTOMETRIC)
    if _channel_pages(tags) > 1 or tags.get(_SUBFILE, 0) & _REDUCED_OR_MASK:
        return _through_tifffile(data, tags)
    if samples == 1 and (bits, kind) in _PILLOWS_GREYS:
        grey = pillow.open_image(data)
        return Undecoded(
            *grey.size, lambda: Raster(np.asarray(grey)[..., None], (1,), no_data=_no_data(tags))
        )
    with_alpha = tags.get(_EXTRA_SAMPLES, (2,)) in _ALPHA
    plain = samples == (3 if model == _RGB else 1) or (
        with_alpha and samples == (4 if model == _RGB else 2)
    )
    if model in _COLOUR_MODELS or (plain and bits <= 8 and kind == 1):
        return pillow.undecoded(data, side)
    if not importlib.util.find_spec("tifffile") and kind == 1:  # What Pillow makes of it serves.
        if (bits, model, samples) in ((8, _RGB, 4), (32, 1, 1)):
            return pillow.undecoded(data, side)
        if plain and (bits, model) == (16, _RGB):
            colour = pillow.open_image(data)
            return Undecoded(*colour.size, lambda: pillow.from_high_bytes(colour))
    return _through_tifffile(data, tags)


def _directories(file: IO[bytes]) -> Iterator[ImageFileDirectory_v2]:
    head = file.read(16)
    head = head if b"+" in head[2:4] else head[:8]
    offset, seen = ImageFileDirectory_v2(head).next, set[int]()
    while offset and offset not in seen and len(seen) < _MAX_DIRECTORIES:
        seen.add(offset)
        file.seek(offset)
        (tags := ImageFileDirectory_v2(head)).load(file)
        yield tags
        offset = tags.next


def _is_camera_raw(tags: ImageFileDirectory_v2) -> bool:
    """A camera puts a thumbnail first, and the sensor's data in a sub-image."""
    return (
        _DNG_VERSION in tags
        or tags.get(_PHOTOMETRIC) in _SENSOR_DATA
        or (tags.get(_SUBFILE) == 1 and _SUB_IMAGES in tags and _MAKE in tags)
    )


def _channel_pages(tags: ImageFileDirectory_v2) -> int:
    declared = _CHANNELS_AS_PAGES.search(str(tags.get(_DESCRIPTION, "")))
    return max(1, int(declared[1]) // tags.get(_SAMPLES, 1)) if declared else 1


def _no_data(tags: ImageFileDirectory_v2) -> float | None:
    declared = str(tags.get(_GDAL_NODATA, "")).strip("\0 ")
    return float(declared.replace(",", ".")) if declared else None


def _through_tifffile(data: bytes, tags: ImageFileDirectory_v2) -> Undecoded:
    file = library("tifffile", "tiff", "a deep or multi-band TIFF").TiffFile(io.BytesIO(data))
    series = next((each for each in file.series if not each.keyframe.is_reduced), None)
    if series is None:
        raise ImageError("the TIFF holds only a reduced copy of its image")
    page = series.keyframe
    pages = _first_of_each_channel(series)
    if len(pages) * page.nbytes > _MAX_UNPACKED_BYTES:
        raise ImageError(f"unpacks to over the limit of {_MAX_UNPACKED_BYTES >> 30} GiB an image")

    def load() -> Raster:
        # Unsqueezed, a page is [separate samples, depth, height, width, interleaved samples].
        planes = [plane for each in pages for plane in each.asarray().reshape(page.shaped)[:, 0]]
        values = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        alpha = tuple(page.extrasamples[:1]) in _ALPHA
        is_grey = values.shape[2] == 1 + alpha
        own = (1, 2, 3) if page.photometric == _RGB else (1,) if is_grey else None
        alpha = alpha and values.shape[2] <= 4
        return Raster(values, own, alpha, _no_data(tags), orientation=tags.get(_ORIENTATION, 1))

    return Undecoded(page.imagewidth, page.imagelength, load)


def _first_of_each_channel(series: Any) -> list[Any]:
    outer = series.axes[: len(series.axes) - len(series.keyframe.axes)]
    if "C" not in outer:
        return [series[0]]
    axis = outer.index("C")
    step = math.prod(series.shape[axis + 1 : len(outer)])
    return [series[channel * step] for channel in range(series.shape[axis])]
