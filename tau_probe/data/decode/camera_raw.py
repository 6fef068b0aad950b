"""Camera RAW files, developed by LibRaw through rawpy."""

import io

from PIL import Image

from .extras import library
from .raster import Undecoded

# Offsets and bytes: Canon's two, Olympus's three, Panasonic's and Fujifilm's. Other makers' files
# begin as any TIFF does, so `tiff` recognises them.
_SIGNATURES = (
    (0, b"II*\0\x10\0\0\0CR"),
    (4, b"ftypcrx "),
    (0, b"IIRO"),
    (0, b"IIRS"),
    (0, b"MMOR"),
    (0, b"IIU\0"),
    (0, b"FUJIFILMCCD-RAW"),
)
_SRGB_CURVE = (2.4, 12.92)  # its exponent, and its slope near black


def recognises(head: bytes) -> bool:
    return any(head.startswith(signature, start) for start, signature in _SIGNATURES)


def undecoded(data: bytes, side: int | None) -> Undecoded:
    raw = library("rawpy", "raw", "camera RAW").RawPy()
    raw.open_buffer(io.BytesIO(data))
    width, height = raw.sizes.width, raw.sizes.height

    def load() -> Image.Image:
        with raw:
            developed = raw.postprocess(
                use_camera_wb=True,
                no_auto_bright=True,  # It would scale each image by its own range.
                adjust_maximum_thr=0,  # So would this.
                gamma=_SRGB_CURVE,
                half_size=side is not None and min(width, height) >= 4 * side,
            )
        return Image.fromarray(developed[..., 0] if developed.shape[2] == 1 else developed)

    return Undecoded(width, height, load, may_be_deep=False)
