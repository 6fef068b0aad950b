"""Small pictures of scored images, made when a notebook shows them."""

import base64
import io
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


def thumbnail(image: Image.Image) -> bytes:
    thin = max(image.size) > SIDE * min(image.size)
    small = image.resize((SIDE, SIDE)) if thin else ImageOps.contain(image, (SIDE, SIDE))
    small.info.clear()  # Comments and profiles can be large, and private.
    small.save(buffer := io.BytesIO(), "JPEG", quality=70)
    return buffer.getvalue()
