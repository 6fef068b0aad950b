"""Small JPEG pictures of images, for reports, notebooks and the labelling page."""

import base64
import io
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageOps

SIDE = 112  # pixels, as reports and notebooks show them
_THUMBNAIL_QUALITY = 70  # keeps a report of 500 thumbnails under 10 MB
_PREVIEW_QUALITY = 95  # A person labels by this picture, so fine detail must survive.


def thumbnail(
    image: Image.Image, side: int = SIDE, draw: Callable[[Image.Image], Image.Image] | None = None
) -> bytes:
    """A compact JPEG whose longer side is `side`. `draw` may change the resized image first."""
    if max(image.size) > side * min(image.size):  # Its shorter side would be under one pixel.
        small = image.resize((side, side))
    else:
        small = ImageOps.contain(image, (side, side))
    return _jpeg(draw(small) if draw else small, quality=_THUMBNAIL_QUALITY)


def preview(image: Image.Image, side: int) -> bytes:
    """A faithful JPEG of at most `side` pixels a side. A smaller image keeps its size."""
    small = image.copy()
    small.thumbnail((side, side))
    return _jpeg(small, quality=_PREVIEW_QUALITY, subsampling=0)


def data_url(kind: str, content: bytes) -> str:
    """A URL that holds a picture of this kind, such as "jpeg" or "png"."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _jpeg(image: Image.Image, **options: Any) -> bytes:
    image.info.clear()  # Comments and profiles can be large, and private.
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()
