"""NumPy's .npy format, which carries in-memory arrays of more than 8 bits to the decoder."""

import io

import numpy as np

from tau_probe.core.errors import ImageError
from .raster import Raster, Undecoded


def recognises(head: bytes) -> bool:
    return head.startswith(np.lib.format.MAGIC_PREFIX)


def encoded(values: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), np.ascontiguousarray(values), allow_pickle=False)
    return buffer.getvalue()


def undecoded(data: bytes, side: int | None) -> Undecoded:
    values = np.load(io.BytesIO(data), allow_pickle=False)
    if values.ndim != 3 or values.dtype.kind not in "uif":
        raise ImageError("an array that is not [height, width, bands] of numbers")
    return Undecoded(values.shape[1], values.shape[0], lambda: Raster.of(values))
