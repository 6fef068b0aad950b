"""The everyday formats, through Pillow."""

import functools
import importlib.util
import io
import threading
from collections.abc import Iterator
from typing import IO

from PIL import ExifTags, Image, UnidentifiedImageError

from tau_probe.core.errors import ImageError, missing_extra
from .raster import MAX_PIXELS, Pages, Raster, Undecoded

# Pillow's other formats include some that start outside programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
# The further pictures in an MPO or HEIC file are previews, or other views of the first.
_WITH_PAGES = ("PNG", "WEBP", "GIF", "AVIF", "TIFF")
_HEAD_BYTES = 4096  # Most PNG files reach their pixels within this.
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


def count_pages(file: IO[bytes]) -> int:
    head = file.read(_HEAD_BYTES)
    if not _may_be_animated(head):
        return 1
    return _count(open_image(head + file.read()))


def pages(data: bytes, side: int | None) -> Pages:
    """A large JPEG is decoded at a reduced size that leaves twice `side` pixels each way."""
    image = open_image(data)
    if (count := _count(image)) == 1:
        return Pages.of(_only_page(data, image, side))
    # A frame is drawn on those before it. Each thread has its own image, so that none goes back.
    own = threading.local()

    def frame(number: int) -> Image.Image:
        opened = vars(own).pop("image", None)  # After a failure, it is not used again.
        if opened is None or opened.tell() > number:
            opened = open_image(data)
        opened.seek(number)
        found = opened.copy()
        own.image = opened
        return found

    def page(number: int) -> Undecoded:
        return Undecoded(*image.size, lambda: frame(number), of_image(image).may_be_deep)

    return Pages(count, page)


def is_whole_stack(image: Image.Image) -> bool:
    """Whether it is a file of several pages that is still as it was opened, at the first."""
    try:
        return _count(image) > 1 and image.tell() == 0
    except ValueError:  # Its file has been closed, which leaves one picture.
        return False


def _count(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if image.format in _WITH_PAGES else 1


def _may_be_animated(head: bytes) -> bool:
    """Most files are told by their first bytes, so that listing them need not read the rest."""
    if head.startswith(_PNG):  # An animation is declared before the pixels.
        return b"acTL" in head or b"IDAT" not in head
    if head[8:12] == b"WEBP":
        return head[12:16] == b"VP8X" and bool(head[20] & 2)
    return head.startswith(b"GIF8") or (head[4:8] == b"ftyp" and b"avis" in head[:64])


def _only_page(data: bytes, image: Image.Image, side: int | None) -> Undecoded:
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


def has_png_exif(file: IO[bytes]) -> bool:
    file.seek(0)
    data = file.read()
    return b"eXIf" in data or b"Raw profile type exif" in data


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
