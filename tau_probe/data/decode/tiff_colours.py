"""What a TIFF's samples mean: its colour model, palette, alpha and orientation.

`page` is always a `tifffile.TiffPage`, and `samples` are its values, [height, width, samples].
"""

from typing import Any

import numpy as np
from PIL import Image

from tau_probe.core.errors import ImageError
from .raster import Raster

# The values of the tags PhotometricInterpretation, ExtraSamples and Compression.
_WHITE_IS_ZERO = 0
_RGB = 2
_PALETTE = 3
_CMYK = 5
_YCBCR = 6
_LAB = 8
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)

_PILLOW_MODES = {_CMYK: "CMYK", _YCBCR: "YCbCr", _LAB: "LAB"}


def is_deep(page: Any) -> bool:
    """Whether `to_raster` gives values other than 8-bit levels."""
    if page.photometric == _PALETTE or page.photometric in _PILLOW_MODES:
        return False
    return page.dtype not in (np.uint8, np.bool_)


def to_raster(samples: np.ndarray, page: Any) -> Raster:
    if samples.dtype.kind not in "buif":
        raise ImageError(f"a TIFF of {samples.dtype} samples, which is not supported")
    no_data = _no_data(page)
    if page.photometric == _PALETTE:
        samples = _through_palette(samples, page.colormap)
    elif page.photometric in _PILLOW_MODES:
        samples = _converted_to_rgb(samples, page)
    else:
        samples = _widened_to_8_bits(samples, page)

    is_colour = page.photometric in (_RGB, _PALETTE, *_PILLOW_MODES) and samples.shape[2] >= 3
    colours = 3 if is_colour else 1
    alpha = _alpha_kind(samples, page, colours)
    if _is_inverted(page):
        white = _white(samples, page)
        samples = np.concatenate([white - samples[..., :1], samples[..., 1:]], axis=2)
        if no_data is not None:  # In the samples' own precision, so that the two stay equal.
            no_data = float(white - no_data if samples.dtype.kind == "f" else int(white) - no_data)
    if alpha == _PREMULTIPLIED_ALPHA and samples.dtype == np.uint8:
        samples = _unpremultiplied(samples)

    if is_colour:
        own_bands: tuple[int, ...] | None = (1, 2, 3)
    elif samples.shape[2] == 1 or alpha is not None:
        own_bands = (1,)
    else:
        own_bands = None
    orientation = page.tags.valueof("Orientation", 1)
    return Raster(samples, own_bands, alpha is not None, no_data, orientation=orientation)


def _no_data(page: Any) -> float | None:
    """GDAL's no-data value. tifffile's own `nodata` is 0 for a file that declares none."""
    declared = str(page.tags.valueof("GDAL_NODATA", "")).strip("\0 ")
    return float(declared.replace(",", ".")) if declared else None


def _through_palette(samples: np.ndarray, colormap: np.ndarray) -> np.ndarray:
    palette = (colormap.T >> 8).astype(np.uint8)  # A TIFF's palette has 16 bits a colour.
    colours = np.take(palette, samples[..., 0], axis=0)
    return np.concatenate([colours, _high_bytes(samples[..., 1:])], axis=2)


def _converted_to_rgb(samples: np.ndarray, page: Any) -> np.ndarray:
    """CMYK, YCbCr or Lab as 8-bit RGB, followed by any extra samples."""
    if samples.dtype not in (np.uint8, np.uint16):
        raise ImageError(f"a {_PILLOW_MODES[page.photometric]} TIFF of {samples.dtype} samples")
    samples = _high_bytes(samples)
    is_interleaved_jpeg = page.compression in _JPEG_COMPRESSIONS and page.planarconfig == 1
    if page.photometric == _YCBCR and is_interleaved_jpeg:
        return samples  # The JPEG decoder has converted it already.
    mode = _PILLOW_MODES[page.photometric]
    count = Image.getmodebands(mode)
    height, width, _ = samples.shape
    picture = Image.frombytes(mode, (width, height), samples[..., :count].tobytes())
    return np.concatenate([np.asarray(picture.convert("RGB")), samples[..., count:]], axis=2)


def _high_bytes(samples: np.ndarray) -> np.ndarray:
    return (samples >> 8 if samples.dtype == np.uint16 else samples).astype(np.uint8, copy=False)


def _widened_to_8_bits(samples: np.ndarray, page: Any) -> np.ndarray:
    """Samples of under 8 bits as levels from 0 to 255. Others stay as they are."""
    bits = page.bitspersample  # a tuple for RGB565, which tifffile widens itself
    if isinstance(bits, tuple) or bits >= 8:
        return samples
    levels = np.linspace(0, 255, 2**bits).round().astype(np.uint8)
    return levels[samples.view(np.uint8)]


def _alpha_kind(samples: np.ndarray, page: Any, colours: int) -> int | None:
    """Which kind of opacity the sample after the colours holds, if it holds one."""
    extras = samples.shape[2] - colours
    if extras != 1:  # In an image of many bands, one that is called alpha is seldom opacity.
        return None
    if not page.extrasamples:  # Some writers of RGBA leave out the tag.
        is_rgba = page.photometric == _RGB and samples.dtype == np.uint8
        return _STRAIGHT_ALPHA if is_rgba else None
    kind = int(page.extrasamples[0])
    return kind if kind in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA) else None


def _unpremultiplied(samples: np.ndarray) -> np.ndarray:
    mode = "RGBa" if samples.shape[2] == 4 else "La"
    height, width, _ = samples.shape
    picture = Image.frombytes(mode, (width, height), samples.tobytes())
    return np.asarray(picture.convert(mode.upper()))


def _is_inverted(page: Any) -> bool:
    is_grey = page.samplesperpixel - len(page.extrasamples) == 1
    return bool(page.photometric == _WHITE_IS_ZERO and is_grey)


def _white(samples: np.ndarray, page: Any) -> Any:
    """The value from which a sample is subtracted, to mirror it within its stored range."""
    white = {"u": 2 ** max(page.bitspersample, 8) - 1, "i": -1, "f": 1}[samples.dtype.kind]
    return samples.dtype.type(white)
