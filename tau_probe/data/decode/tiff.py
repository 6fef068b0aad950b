"""TIFF, through tifffile. It gives the stored samples, and `tiff_colours` interprets them."""

import io
import logging
import math
import threading
from functools import partial
from typing import IO, Any

import numpy as np

from tau_probe.core.errors import ImageError
from . import camera_raw
from .raster import Pages, Raster, Undecoded
from .tiff_colours import is_deep, to_raster
from .tiff_pages import TiffImage, images_in, lacks_later_pages

_SENSOR_DATA = (32803, 34892)  # photometric interpretations: colour filter array, and linear raw
_MAX_UNPACKED_BYTES = 4 << 30  # a bound on memory, as the pixel limit does not count bands

# tifffile logs each odd tag that it meets. With no handler at all, Python would print them.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def recognises(head: bytes) -> bool:
    return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def count_pages(file: IO[bytes]) -> int:
    opened = _open(file)
    return 1 if _is_camera_raw(opened.pages.first) else _pages(opened).count


def pages(data: bytes, side: int | None) -> Pages:
    file = _open(io.BytesIO(data))
    if not file.pages:
        raise ImageError("damaged image: the TIFF has no pages, and may be cut short")
    if _is_camera_raw(file.pages.first):
        return Pages.of(camera_raw.undecoded(data, side))
    return _pages(file)


def _pages(file: Any) -> Pages:
    """If the file is cut short, one more page stands for those that are lost."""
    images, lock = images_in(file), threading.Lock()

    def load(image: TiffImage) -> Raster:
        with lock:  # The pages share one position in the file.
            planes = image.read()
        samples = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        return to_raster(samples, image.header)

    def page(number: int) -> Undecoded:
        if number == len(images):
            raise ImageError("damaged image: the file is cut short, and later pages are lost")
        image, header = images[number], images[number].header
        size = _checked_size(image)
        return Undecoded(
            header.imagewidth, header.imagelength, partial(load, image), is_deep(header), size
        )

    return Pages(len(images) + lacks_later_pages(file), page)


def _checked_size(image: TiffImage) -> int:
    header = image.header
    if header.dtype is None:
        raise ImageError("a TIFF whose type of sample is not supported")
    # A tile is unpacked whole, even if it is declared to be far larger than the image.
    size = max(image.size, math.prod(header.chunks)) * header.dtype.itemsize
    if size > _MAX_UNPACKED_BYTES:
        raise ImageError(f"unpacks to over the limit of {_MAX_UNPACKED_BYTES >> 30} GiB an image")
    return size


def _open(file: IO[bytes]) -> Any:
    import tifffile  # Here, so that a run with no TIFF does not wait for the import.

    # An OME description can name other files as its pages. Do not open those.
    # And tifffile would call the pages uniform, and give all one header, after looking at a few.
    return tifffile.TiffFile(file, _multifile=False, is_uniform=False)


def _is_camera_raw(page: Any) -> bool:
    """Most RAW formats are TIFFs with a thumbnail first, and the sensor's data in a sub-image."""
    if page.is_dng or page.photometric in _SENSOR_DATA:
        return True
    return page.subfiletype == 1 and "SubIFDs" in page.tags and "Make" in page.tags
