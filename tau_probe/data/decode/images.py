"""The one image reader: encoded bytes or in-memory pixels to an upright 8-bit RGB picture."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, TypeVar

import numpy as np
from PIL import Image

from tau_probe.core.errors import ImageError, brief
from . import array, camera_raw, dicom, pillow, tiff
from .raster import (
    MAX_PAGES,
    MAX_PIXELS,
    Bands,
    Pages,
    Raster,
    Undecoded,
    Window,
    to_picture,
    too_many_pages,
)

DECODER_VERSION = 4  # part of the cache key: raise it when any file would decode differently

SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|tiff?|btf|bmp|gif|avif|hei[cf]|hif|jp2|j2k|p[bgpn]m"
    r"|dcm|dicom|dng|nef|nrw|cr[23]|arw|raf|orf|rw2|pef|srw)$",
    re.I,
)
_HEAD_BYTES = 132  # DICOM's signature ends here, and every other format's sooner.
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Larger images are decoded one at a time, so that peak memory does not grow with the threads.
_HUGE_PIXELS = 30_000_000
_one_huge_image = threading.Lock()


class Stack:
    """A file's bytes, whose headers are read once for all its pages."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._pages: Pages | None = None
        self._lock = threading.Lock()

    def page(self, number: int) -> Undecoded:
        with self._lock:
            if self._pages is None:
                self._pages = _pages(self.data, None)
        if number >= self._pages.count:
            raise ImageError(
                f"no page {number}: the file has {self._pages.count:,}, counted from 0"
            )
        return self._pages.page(number)


@dataclass(frozen=True)
class Page:
    """One image of a stack. `hash` covers the file's content and the page's number."""

    stack: Stack
    number: int
    hash: str


Content = bytes | Image.Image | Page
Result = TypeVar("Result")


def decode(
    content: Content,
    shrink: Callable[[Image.Image], Result],
    side: int | None = None,
    *,
    window: Window | None = None,
    bands: Bands | None = None,
    trim: bool = False,
) -> Result:
    """Decode an image and return `shrink` of it, so that the full picture is soon freed.

    A large photo may be decoded at a reduced size that leaves twice `side` pixels each way.
    `Preprocessing.decode` calls this with a probe's own window and bands. A whole stack is an
    error, as its first page must not answer for the rest.
    """
    with _loaded(content, side, alone=True) as image:
        if bands and isinstance(image, Image.Image):
            image = _as_raster(image)
        if isinstance(image, Raster):
            orientation = image.orientation
            image = to_picture(image, window, bands, trim)
        else:
            orientation = pillow.orientation_of(image)
        if orientation in _UPRIGHT:
            image = image.transpose(_UPRIGHT[orientation])
        return shrink(_to_rgb(image))


def may_be_deep(content: Content) -> bool:
    """False if the header alone shows 8 bits or fewer, or cannot be read."""
    try:
        return _undecoded(content, None).may_be_deep
    except Exception:  # Decoding says what is wrong with it.
        return False


def summarise_if_deep(content: Content, summarise: Callable[[Raster], Result]) -> Result | None:
    """`summarise` of an image's values as stored, or None if it is an ordinary 8-bit picture."""
    if not may_be_deep(content):
        return None
    with _loaded(content, None) as image:
        return summarise(image) if isinstance(image, Raster) and image.is_deep else None


def count_pages(file: IO[bytes]) -> int:
    """How many images it holds. Previews, masks and a microscope's channels do not count."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if camera_raw.recognises(head):
        return 1
    decoder = next((each for each in (dicom, tiff) if each.recognises(head)), pillow)
    try:
        count: int = decoder.count_pages(file)
    except Exception:  # Decoding says what is wrong with it.
        return 1
    return count if 1 < count <= MAX_PAGES else 1


def looks_like_image(path: str) -> bool:
    """Judged by its first bytes, for a file whose name does not say."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
            if not (head.endswith(b"DICM") or tiff.recognises(head) or camera_raw.recognises(head)):
                Image.open(file, formats=pillow.formats())
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True


@contextmanager
def _loaded(
    content: Content, side: int | None, *, alone: bool = False
) -> Iterator[Image.Image | Raster]:
    try:
        found = _undecoded(content, side, alone=alone)
        pixels = found.width * found.height
        if not pixels:
            raise ImageError("the image has no pixels")
        if pixels > MAX_PIXELS:
            raise Image.DecompressionBombError
        with _one_huge_image if pixels > _HUGE_PIXELS else nullcontext():
            image = found.load()
            if isinstance(image, Image.Image) and image.mode.startswith(("I", "F")):
                image = _as_raster(image)  # Pillow's modes of more than 8 bits
            yield image
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # Each library raises many types on damaged files.
        raise ImageError(f"damaged image: {brief(error)}") from error


def _undecoded(content: Content, side: int | None, *, alone: bool = False) -> Undecoded:
    """Of a whole stack, this is the first page, or with `alone` an error."""
    if isinstance(content, Page):
        return content.stack.page(content.number)
    if isinstance(content, Image.Image):
        return pillow.of_image(content)
    pages = _pages(content, side)
    if alone and pages.count > 1:
        raise ImageError(
            f"a stack of {pages.count:,} pages or frames, where one image was expected: give it as "
            "a file with its format's own extension, or give each page alone"
        )
    return pages.page(0)


def _pages(data: bytes, side: int | None) -> Pages:
    head = data[:_HEAD_BYTES]
    if dicom.recognises(head):
        pages = dicom.pages(data)
    elif camera_raw.recognises(head):  # Canon's also begins as a TIFF does.
        pages = Pages.of(camera_raw.undecoded(data, side))
    elif tiff.recognises(head):
        pages = tiff.pages(data, side)
    elif array.recognises(head):
        pages = Pages.of(array.undecoded(data, side))
    else:
        pages = pillow.pages(data, side)
    if pages.count > MAX_PAGES:
        raise too_many_pages()
    return pages


def _as_raster(image: Image.Image) -> Raster:
    has_bands = image.mode.startswith(("I", "F", "RGB")) or image.mode in ("L", "LA")
    raster = Raster.of(np.asarray(image if has_bands else image.convert("RGB")))
    raster.orientation = pillow.orientation_of(image)
    return raster


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        image = Image.new("RGB", drawing.size, "white")
        image.paste(drawing, mask=drawing)
    return image if image.mode == "RGB" else image.convert("RGB")
