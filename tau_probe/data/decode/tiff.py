"""TIFF, through tifffile. It gives the stored samples, and `tiff_colours` interprets them."""

import io
import logging
import math
import re
from itertools import islice
from typing import IO, Any

import numpy as np

from tau_probe.core.errors import ImageError, brief
from . import camera_raw
from .raster import Raster, Undecoded
from .tiff_colours import is_deep, to_raster

_SENSOR_DATA = (32803, 34892)  # photometric interpretations: colour filter array, and linear raw
_CHANNEL_COUNT = re.compile(r'(?:\nchannels=|SizeC=")(\d+)')  # in ImageJ and OME descriptions
_MAX_UNPACKED_BYTES = 4 << 30  # a bound on memory, as the pixel limit does not count bands
_MAX_PAGES_SCANNED = 1000  # a bound on time, as a damaged file's pages can form a loop

# tifffile logs each odd tag that it meets. With no handler at all, Python would print them.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def recognises(head: bytes) -> bool:
    return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def has_more_pages(file: IO[bytes]) -> bool:
    """Overviews, masks and a microscope's channels are parts of one image, and do not count."""
    pages = _open(file).pages
    if _is_camera_raw(pages.first):
        return False
    images = filter(_is_full_image, islice(pages, _MAX_PAGES_SCANNED))
    after_the_first_image = islice(images, _pages_per_image(pages.first), None)
    return next(after_the_first_image, None) is not None


def undecoded(data: bytes, side: int | None) -> Undecoded:
    file = _open(io.BytesIO(data))
    if not file.pages:
        raise ImageError("damaged image: the TIFF has no pages, and may be cut short")
    if _is_camera_raw(file.pages.first):
        return camera_raw.undecoded(data, side)
    pages = _pages_of_first_image(file)
    header = pages[0].keyframe
    if header.dtype is None:
        raise ImageError("a TIFF whose type of sample is not supported")
    # A tile is unpacked whole, even if it is declared to be far larger than the image.
    values = max(len(pages) * header.size, math.prod(header.chunks))
    if values * header.dtype.itemsize > _MAX_UNPACKED_BYTES:
        raise ImageError(f"unpacks to over the limit of {_MAX_UNPACKED_BYTES >> 30} GiB an image")

    def load() -> Raster:
        planes = [plane for page in pages for plane in _planes(page, len(data))]
        samples = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        return to_raster(samples, header)

    return Undecoded(header.imagewidth, header.imagelength, load, may_be_deep=is_deep(header))


def _open(file: IO[bytes]) -> Any:
    import tifffile  # Here, so that a run with no TIFF does not wait for the import.

    # An OME description can name other files as its pages. Do not open those.
    return tifffile.TiffFile(file, _multifile=False)


def _is_camera_raw(page: Any) -> bool:
    """Most RAW formats are TIFFs with a thumbnail first, and the sensor's data in a sub-image."""
    if page.is_dng or page.photometric in _SENSOR_DATA:
        return True
    return page.subfiletype == 1 and "SubIFDs" in page.tags and "Make" in page.tags


def _is_full_image(page: Any) -> bool:
    return not (page.keyframe.is_reduced or page.keyframe.is_mask)


def _pages_per_image(first: Any) -> int:
    """More than one if a microscope stored each channel as a page."""
    declared = _CHANNEL_COUNT.search(first.description)
    return max(1, int(declared[1]) // first.samplesperpixel) if declared else 1


def _pages_of_first_image(file: Any) -> list[Any]:
    first = file.pages.first
    if _is_full_image(first) and _pages_per_image(first) == 1:
        return [first]  # `file.series` would read the header of every page.
    series = next((each for each in file.series if _is_full_image(each)), None)
    if series is None:
        raise ImageError("the TIFF holds only a reduced copy of its image")
    page_axes = series.axes[: len(series.axes) - len(series.keyframe.axes)]
    if "C" not in page_axes:
        return [series[0]]
    axis = page_axes.index("C")
    step = math.prod(series.shape[axis + 1 : len(page_axes)])
    return [series[channel * step] for channel in range(series.shape[axis])]


def _planes(page: Any, file_size: int) -> np.ndarray:
    """A page as [planes, height, width, samples]. Planar files have a plane for each sample."""
    header = page.keyframe
    # The JPEG and fax decoders would fill in the missing part of an image without a word.
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if header.compression != 1 and max(ends, default=0) > file_size:
        raise ImageError("damaged image: the file is cut short")
    try:
        values = page.asarray(maxworkers=1)  # The caller has its own threads.
    except NotImplementedError as error:
        raise ImageError(f"a kind of TIFF that cannot be read: {brief(error)}") from error
    return values.reshape(header.shaped)[:, 0]  # the first slice, if it has depth
