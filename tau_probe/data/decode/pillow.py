"""The everyday formats, through Pillow."""

import functools
import importlib.util
import io
from collections.abc import Iterator

from PIL import ExifTags, Image, UnidentifiedImageError

from tau_probe.core.errors import ImageError, missing_extra
from .raster import MAX_PIXELS, Raster, Undecoded

# Pillow's other formats include some that start outside programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_DEEP_COLOUR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # bit depth and colour type
_PNG_COMPRESSED_METADATA = (b"iCCP", b"zTXt", b"iTXt")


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
        # Pillow refuses a colour profile or text that unpacks to over 1 MB. Neither is needed.
        return Image.open(io.BytesIO(b"".join(_without_metadata(data))), formats=["PNG"])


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


def _deep_colour_png(data: bytes, image: Image.Image) -> Raster:
    """Pillow keeps only the high byte of 16-bit colour, which would lose 12-bit data."""
    import imagecodecs

    raster = Raster.of(imagecodecs.png_decode(b"".join(_without_metadata(data))))
    # Pillow's getexif would decode the pixels again, to look for metadata after them.
    raster.orientation = orientation_of(image) if b"eXIf" in data else 1
    return raster


def _without_metadata(png: bytes) -> Iterator[bytes]:
    """The parts of a PNG file, less the chunks that hold compressed text or a colour profile."""
    yield _PNG
    start = len(_PNG)
    while start < len(png):
        # A chunk is its length, its type, its data and a checksum. All but the data are 4 bytes.
        end = start + 12 + int.from_bytes(png[start : start + 4])
        kind = png[start + 4 : start + 8]
        if kind not in _PNG_COMPRESSED_METADATA:
            yield png[start:end]
        if kind == b"IEND":
            return
        start = end


def _why_not_an_image(data: bytes) -> str:
    if not data:
        return "empty file"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the image: run `git lfs pull`"
    if data[:256].lstrip().startswith(b"<"):
        return "an HTML or XML page, not an image"
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and "HEIF" not in formats():
        return missing_extra("heic", "HEIC")
    return "not an image in a supported format"
