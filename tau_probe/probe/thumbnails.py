"""Small pictures of scored images, for a notebook or a report."""

import base64
import io
from collections.abc import Callable
from contextlib import suppress

from PIL import Image, ImageOps

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError
from tau_probe.data.fetch import read_content
from tau_probe.encode.reader import Reader

SIDE = 112


def thumbnails(reader: Reader, preprocessing: Preprocessing, rows: list[int]) -> list[str]:
    """Data URLs; empty where the image cannot be read again."""
    found = dict.fromkeys(rows, "")
    for row, item in zip(range(max(rows, default=-1) + 1), reader.items(), strict=False):
        if row in found:
            with suppress(ImageError):
                content = preprocessing.decode(read_content(item), thumbnail, SIDE)
                found[row] = f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
    return list(found.values())


def thumbnail(
    image: Image.Image, side: int = SIDE, draw: Callable[[Image.Image], Image.Image] | None = None
) -> bytes:
    thin = max(image.size) > side * min(image.size)
    small = image.resize((side, side)) if thin else ImageOps.contain(image, (side, side))
    small.info.clear()  # Comments and profiles can be large, and private.
    (draw(small) if draw else small).save(buffer := io.BytesIO(), "JPEG", quality=70)
    return buffer.getvalue()
