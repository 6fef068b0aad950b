"""What an image's header shows, so that a bad or huge one is refused before it joins the queue."""

import io

from fastapi import HTTPException
from PIL import Image

from tau_probe.core.errors import ImageError, brief
from tau_probe.data.decode import array, camera_raw, dicom, pillow, tiff
from tau_probe.data.decode.images import Stack, count_pages
from tau_probe.data.decode.raster import MAX_PIXELS

_BYTES_PER_PIXEL = 8  # 16-bit RGBA. A TIFF with more bands may unpack to no more than that would.
# pydicom inflates the whole of such a file before its size can be read.
_DEFLATED_DICOM = b"1.2.840.10008.1.2.1.99"


def check_header(content: bytes, max_megapixels: float) -> None:
    limit = min(max_megapixels * 10**6, MAX_PIXELS)
    too_large = HTTPException(413, f"The image is over the limit of {limit / 10**6:g} megapixels.")
    if array.recognises(content):
        raise unusable("a NumPy array, not an image file")
    if dicom.recognises(content) and _DEFLATED_DICOM in content:
        raise unusable("deflated DICOM, whose size cannot be checked: use another transfer syntax")
    try:
        found = Stack(content).page(0)
    except Image.DecompressionBombError:
        raise too_large from None
    except ImageError as error:
        raise unusable(str(error)) from error
    except Exception as error:  # Each library raises many types on damaged files.
        raise unusable(f"damaged image: {brief(error)}") from error
    if found.width * found.height > limit or found.unpacked_bytes > _BYTES_PER_PIXEL * limit:
        raise too_large
    if (pages := count_pages(io.BytesIO(content))) > 1:
        raise unusable(f"a stack of {pages:,} pages or frames: send each alone")


def unusable(reason: str) -> HTTPException:
    return HTTPException(422, f"Cannot use the image: {reason}.")


def suffix_of(content: bytes) -> str:
    """For a file that holds a readable image. Camera RAW gets none, and is listed by content."""
    if dicom.recognises(content):
        return ".dcm"
    if camera_raw.recognises(content):
        return ""
    if tiff.recognises(content):
        return ".tif"
    kind = (pillow.open_image(content).format or "").lower()
    return "." + {"jpeg": "jpg", "mpo": "jpg", "jpeg2000": "jp2"}.get(kind, kind)
