"""The everyday formats, through Pillow."""

import functools
import importlib.util
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tau_probe.core.errors import ImageError
from .raster import MAX_PIXELS, Raster, Undecoded

# Pillow's other formats include some that start outside programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_FEWEST_LEVELS = 32
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_DEEP_COLOUR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # bit depth and colour type
_PNG_COMPRESSED_NOTES = (b"iCCP", b"zTXt", b"iTXt")


@functools.cache
def formats() -> list[str]:
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def open_image(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=formats())
    except UnidentifiedImageError as error:
        raise ImageError(_why_not_an_image(data)) from error
    except ValueError:
        if not data.startswith(_PNG):
            raise
        # Pillow refuses a profile or a note that unpacks to over 1 MB. The pixels need neither.
        return Image.open(io.BytesIO(b"".join(_without_notes(data))), formats=["PNG"])


def undecoded(data: bytes, side: int | None) -> Undecoded:
    """A large JPEG is decoded at a reduced size that leaves twice `side` pixels each way."""
    image = open_image(data)
    if data.startswith(_PNG) and data[24:26] in _PNG_DEEP_COLOUR:
        return Undecoded(*image.size, lambda: _deep_colour_png(data, image))
    if side and image.width * image.height <= MAX_PIXELS:
        image.draft(None, (2 * side, 2 * side))
    return of_image(image)


def of_image(image: Image.Image) -> Undecoded:
    def load() -> Image.Image:
        image.load()
        return image

    return Undecoded(*image.size, load, may_be_deep=image.mode.startswith(("I", "F")))


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken metadata never rejects good pixels.
        return 1


def from_high_bytes(image: Image.Image) -> Raster:
    """Pillow's reading of 16-bit colour, which serves only if the image uses the high byte."""
    levels = np.asarray(image)
    if np.ptp(levels[..., :3]) < _FEWEST_LEVELS:
        raise ImageError("this 16-bit colour image needs the `tiff` extra: install tau-probe[tiff]")
    return Raster.of(levels.astype(np.uint16) * 257)


def _deep_colour_png(data: bytes, image: Image.Image) -> Raster:
    if importlib.util.find_spec("imagecodecs"):
        import imagecodecs

        raster = Raster.of(imagecodecs.png_decode(b"".join(_without_notes(data))))
    else:
        raster = from_high_bytes(image)
    # Pillow's getexif would decode the pixels again, to look for metadata after them.
    raster.orientation = orientation_of(image) if b"eXIf" in data else 1
    return raster


def _without_notes(png: bytes) -> Iterator[bytes]:
    yield _PNG
    start = len(_PNG)
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if png[start + 4 : start + 8] not in _PNG_COMPRESSED_NOTES:
            yield png[start:end]
        start = len(png) if png[start + 4 : start + 8] == b"IEND" else end


def _why_not_an_image(data: bytes) -> str:
    if not data:
        return "empty file"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the image: run `git lfs pull`"
    if data[:256].lstrip().startswith(b"<"):
        return "an HTML or XML page, not an image"
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and "HEIF" not in formats():
        return "HEIC needs the `heic` extra: install tau-probe[heic]"
    return "not an image in a supported format"
