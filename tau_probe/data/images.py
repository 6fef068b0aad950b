"""The one image reader: encoded bytes or in-memory pixels to an upright 8-bit RGB picture."""

import functools
import importlib.util
import io
import re
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tau_probe.core.errors import ImageError, brief

DECODER_VERSION = 1  # part of the cache key: raise it when any file would decode differently
MAX_PIXELS = 160_000_000

# Pillow's other formats include some that start outside programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|tiff?|bmp|gif|avif|hei[cf]|hif|jp2|j2k|p[bgpn]m)$", re.I
)
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 30_000_000
_one_huge_image = threading.Lock()  # so that peak memory does not grow with the thread count

Result = TypeVar("Result")


def decode(
    content: bytes | Image.Image, shrink: Callable[[Image.Image], Result], side: int | None = None
) -> Result:
    """Decode an image and return `shrink` of it, so that the full picture is soon freed.

    A large JPEG is decoded at a reduced size that leaves twice `side` pixels each way.
    """
    try:
        image = open_image(content) if isinstance(content, bytes) else content
        pixels = image.width * image.height
        if not pixels:
            raise ImageError("the image has no pixels")
        if pixels > MAX_PIXELS:
            raise Image.DecompressionBombError
        if side and image is not content:
            image.draft(None, (2 * side, 2 * side))
        with _one_huge_image if image.width * image.height > _HUGE_PIXELS else nullcontext():
            image.load()
            return shrink(_to_rgb(_upright(image)))
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # Pillow's plugins raise many types on damaged files.
        raise ImageError(f"damaged image: {brief(error)}") from error


def looks_like_image(path: str) -> bool:
    try:
        Image.open(path, formats=_formats()).close()
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True


@functools.cache
def _formats() -> list[str]:
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def open_image(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError as error:
        raise ImageError(_why_not_an_image(data)) from error


def _why_not_an_image(data: bytes) -> str:
    if not data:
        return "empty file"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the image: run `git lfs pull`"
    if data[:256].lstrip().startswith(b"<"):
        return "an HTML or XML page, not an image"
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
        return "HEIC needs the `heic` extra: install tau-probe[heic]"
    return "not an image in a supported format"


def _upright(image: Image.Image) -> Image.Image:
    turn = None
    with suppress(Exception):  # Broken metadata never rejects good pixels.
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_eight_bits(np.array(image, np.float32), image.mode == "F"))
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        image = Image.new("RGB", drawing.size, "white")
        image.paste(drawing, mask=drawing)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(values: np.ndarray, floating: bool) -> np.ndarray:
    """White is the smallest usual full scale that holds every value; other data is stretched."""
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    scales = (1, 255, 4095, 65535) if floating else (255, 4095, 65535)
    # Resampling leaves float data a little outside its range.
    slack = 0.05 if floating else 0
    white = next((s for s in scales if -slack * s <= low and high <= s * (1 + slack)), None)
    if white is None:
        values -= low
    values *= 255 / (white or (high - low) or 1)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
