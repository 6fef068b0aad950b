"""Which of several copies of a picture is the one to keep."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError
from tau_probe.data.fetch import read_content
from tau_probe.data.items import Item

_SIDE = 384  # pixels; detail is compared at one size, so that enlarging a copy gains it none
_BLURRED = 0.7  # of the sharpest copy's detail. JPEG's blocks add some, but seldom this much.
_SAME_SIZE = 0.98  # of the most pixels


@dataclass(frozen=True)
class Quality:
    """All are zero for an image that cannot be read."""

    width: int = 0
    height: int = 0
    detail: float = 0.0
    bytes: int = 0  # zero for a part of a file too

    @classmethod
    def of(cls, item: Item, preprocessing: Preprocessing) -> "Quality":
        try:
            content = read_content(item)
            width, height, detail = preprocessing.decode(content, _measured)
        except ImageError:
            return cls()
        size = len(content) if isinstance(content, bytes) and not item.ref.region else 0
        return cls(width, height, detail, size)

    def __str__(self) -> str:
        if not self.width:
            return ""
        size = f"{self.bytes / 1e6:.1f} MB" if self.bytes >= 1e6 else f"{self.bytes / 1e3:.1f} kB"
        return f"{self.width} \N{MULTIPLICATION SIGN} {self.height}" + f", {size}" * bool(
            self.bytes
        )


def best(copies: Sequence[Quality]) -> int:
    """Of those that are not blurred, the one with most pixels, then most bytes, then the first."""
    sharpest = max(each.detail for each in copies)
    pixels = [each.width * each.height * (each.detail >= _BLURRED * sharpest) for each in copies]
    largest = [place for place, count in enumerate(pixels) if count >= _SAME_SIZE * max(pixels)]
    return max(largest, key=lambda place: copies[place].bytes)


def _measured(image: Image.Image) -> tuple[int, int, float]:
    """Its size, and the mean size of its Laplacian."""
    small = image.convert("L").convert("F").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS)
    grey = np.asarray(small)
    laplacian = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
    return image.width, image.height, float(np.abs(laplacian).mean())
