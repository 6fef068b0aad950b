"""Which pages of a TIFF are images, which are their channels, and which are only previews.

`file` is always a `tifffile.TiffFile`.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tau_probe.core.errors import ImageError, brief
from .raster import MAX_PAGES, too_many_pages

_BESIDE_A_SLIDE = ("Thumbnail", "Label", "Macro", "Map")  # tifffile's names for a scanner's extras


@dataclass(frozen=True)
class TiffImage:
    """`header` is a `tifffile.TiffPage`. `read` unpacks `size` values to give the image."""

    header: Any
    size: int
    read: Callable[[], list[np.ndarray]]  # planes, each [height, width, samples]


def images_in(file: Any) -> list[TiffImage]:
    with suppress(IndexError):  # This also stops at a damaged file whose pages form a loop.
        file.pages.get(MAX_PAGES)
        raise too_many_pages()
    images: list[TiffImage] = []
    described = set()
    for series in filter(_is_declared, file.series):
        described |= {page.treeindex for level in series.levels for page in level if page}
        if _is_full_image(series.keyframe) and series.name not in _BESIDE_A_SLIDE:
            images += _of_series(series)
    for page in (file.pages.get(n) for n in range(len(file.pages)) if (n,) not in described):
        if _is_full_image(page):
            images += _of_pages([page])
    if not images:
        raise ImageError("the TIFF holds only a reduced copy of its image")
    return images


def lacks_later_pages(file: Any) -> bool:
    """Whether its last page points to one that is missing. tifffile only logs that."""
    layout, place = file.tiff, file.pages.next_page_offset
    if place is None:  # tifffile has found the pages some other way.
        return False
    file.filehandle.seek(place)
    pointer = file.filehandle.read(layout.offsetsize).ljust(layout.offsetsize, b"\0")
    return bool(struct.unpack(layout.offsetformat, pointer)[0])


def _is_declared(series: Any) -> bool:
    """Whether the file says more of the series than its pages themselves do."""
    if series.kind == "shaped":  # A page that is copied out of a stack keeps the stack's shape.
        return "C" in series.axes or '"truncated"' in series.keyframe.description
    return bool(series.kind != "generic")  # That one is a guess, from the pages' sizes.


def _is_full_image(page: Any) -> bool:
    return not (page.keyframe.is_reduced or page.keyframe.is_mask)


def _of_series(series: Any) -> Iterator[TiffImage]:
    header = series.keyframe
    # With one header for all its pages, as in a MetaMorph file, a series can only be read whole.
    whole = functools.cache(lambda: series.asarray(maxworkers=1).reshape(-1, *header.shaped))
    for numbers in _page_numbers(series):
        if series.is_truncated:
            yield TiffImage(header, series.size, partial(_planes_in, whole, numbers))
        elif pages := [series[n] for n in numbers if series[n] is not None]:
            yield from _of_pages(pages)


def _page_numbers(series: Any) -> list[list[int]]:
    """Those of each image: one, or several if a microscope stored each channel as a page."""
    page_size = max(series.keyframe.size, 1)
    if series.size // page_size > MAX_PAGES:
        raise too_many_pages()
    numbers = np.arange(series.size // page_size)
    axis = series.axes.find("C")
    pages_apart = math.prod(series.shape[axis + 1 :]) // page_size if axis >= 0 else 0
    if not pages_apart:
        return list(numbers[:, None].tolist())
    channels = series.shape[axis]
    by_channel = numbers.reshape(-1, channels, pages_apart)
    return list(by_channel.swapaxes(1, 2).reshape(-1, channels).tolist())


def _of_pages(channels: list[Any]) -> Iterator[TiffImage]:
    """One image, or one for each slice if the pages have depth."""
    header = channels[0].keyframe
    if header.imagedepth > MAX_PAGES:
        raise too_many_pages()

    def read() -> list[np.ndarray]:
        return [plane for page in channels for plane in _values(page)]

    volume = functools.cache(read) if header.imagedepth > 1 else read
    for depth in range(header.imagedepth):
        yield TiffImage(header, len(channels) * header.size, partial(_slices, volume, depth))


def _planes_in(whole: Callable[[], np.ndarray], numbers: list[int]) -> list[np.ndarray]:
    return [plane[0] for number in numbers for plane in whole()[number]]


def _slices(volume: Callable[[], list[np.ndarray]], depth: int) -> list[np.ndarray]:
    return [plane[depth] for plane in volume()]


def _values(page: Any) -> Any:
    """[planes, depth, height, width, samples]. A planar file has a plane for each sample."""
    header = page.keyframe
    # The JPEG and fax decoders would fill in the missing part of an image without a word.
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if header.compression != 1 and max(ends, default=0) > page.parent.filehandle.size:
        raise ImageError("damaged image: the file is cut short")
    try:
        return page.asarray(maxworkers=1).reshape(header.shaped)  # The caller has its own threads.
    except NotImplementedError as error:
        raise ImageError(f"a kind of TIFF that cannot be read: {brief(error)}") from error
