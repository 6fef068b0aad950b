"""The one image reader: encoded bytes or in-memory pixels to an upright 8-bit RGB picture."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import IO, Protocol, TypeVar

import numpy as np
from PIL import Image

from tau_probe.core.errors import ImageError, brief
from tau_probe.core.image_ref import Box
from . import array, camera_raw, crops, dicom, pillow, tiff
from .orientation import Size, upright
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
# Larger images are decoded one at a time, so that peak memory does not grow with the threads.
_HUGE_PIXELS = 30_000_000
_one_huge_image = threading.Lock()


class Paged(Protocol):
    """A `Stack` or a video."""

    def page(self, number: int, side: int | None) -> Undecoded: ...


class Stack:
    """A file's bytes, whose headers are read once for all its pages."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._pages: Pages | None = None
        self._lock = threading.Lock()

    def page(self, number: int, side: int | None = None) -> Undecoded:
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
    """One image of a stack or a video. `hash` covers the file's content and the page's number."""

    stack: Paged
    number: int
    file_hash: str
    hash: str


class SharedImage:
    """An image that is decoded once for all its boxes."""

    def __init__(self, content: bytes | Page, file_hash: str) -> None:
        self.content, self.file_hash = content, file_hash
        self.size_in_memory = len(content) if isinstance(content, bytes) else 0
        self._decoded: tuple[object, Image.Image] | None = None
        self._lock = threading.Lock()

    def picture(self, window: Window | None, bands: Bands | None) -> Image.Image:
        with self._lock:
            if self._decoded is None or self._decoded[0] != (window, bands):
                picture = decode(self.content, lambda image: image, window=window, bands=bands)
                self._decoded = (window, bands), picture
                self.size_in_memory += 4 * picture.width * picture.height
            return self._decoded[1]


@dataclass(frozen=True)
class Crop:
    """A box of an upright image. `hash` covers the file's content, any page, and the box."""

    image: SharedImage
    box: Box
    hash: str
    in_surroundings: bool = False  # as a person sees it, and not as the network does


Content = bytes | Image.Image | Page | Crop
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
    if isinstance(content, Crop):
        cut = crops.in_surroundings if content.in_surroundings else crops.cropped
        return shrink(cut(content.image.picture(window, bands), content.box))
    with _loaded(content, side, alone=True) as image:
        if bands and isinstance(image, Image.Image):
            image = _as_raster(image)
        if isinstance(image, Raster):
            orientation = image.orientation
            image = to_picture(image, window, bands, trim)
        else:
            orientation = pillow.orientation_of(image)
        return shrink(_to_rgb(upright(image, orientation)))


def stored_size(file: IO[bytes]) -> tuple[Size, int]:
    """The size of the pixels as they are stored, and their EXIF orientation."""
    with suppress(Exception):  # Most files tell in their header. Decoding says what is wrong.
        image = Image.open(file, formats=["JPEG", "PNG", "WEBP", "BMP"])
        # Pillow would decode a PNG to look for metadata after its pixels.
        has_exif = image.format != "PNG" or pillow.has_png_exif(file)
        return image.size, pillow.orientation_of(image) if has_exif else 1
    file.seek(0)
    with _loaded(file.read(), None) as loaded:
        if isinstance(loaded, Raster):
            return (loaded.values.shape[1], loaded.values.shape[0]), loaded.orientation
        return loaded.size, pillow.orientation_of(loaded)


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
    if isinstance(content, Crop):
        content = content.image.content
    if isinstance(content, Page):
        return content.stack.page(content.number, side)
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
