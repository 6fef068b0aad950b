"""Reading a mask by its colours: a defect is any pixel that is not of the background's."""

import numpy as np
from PIL import Image, ImageOps

from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.core.image_ref import ImageRef

_SAME_SHAPE = 0.02  # the difference in aspect ratio that rounding a resized mask may cause
_MIN_JPEG_NOISE = 32  # levels by which JPEG may move a flat colour; a round number
_SURROUNDS = 0.9  # A colour that has this share of the border may be the background; not tuned.


def read_mask(path: str, size: tuple[int, int]) -> np.ndarray:
    """Which pixels are defects, at `size`, which is its image's height and width."""
    ref = ImageRef.parse(path)
    try:
        with Image.open(ref.file) as stored:
            stored.seek(ref.frame or 0)
            is_jpeg = stored.format == "JPEG"
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise TauProbeError(f"Cannot read the mask {path}: {brief(error)}.") from error
    require(
        abs(image.height * size[1] / (image.width * size[0]) - 1) <= _SAME_SHAPE,
        f"The mask {path} is {image.width} x {image.height} pixels, and its image "
        f"{size[1]} x {size[0]}. They must have one shape.",
    )
    marked = _defects(image, is_jpeg)
    if marked is None:
        raise TauProbeError(
            f"Cannot tell which colour of the mask {path} is the background. Save it with a black "
            "or transparent background."
        )
    return np.asarray(Image.fromarray(marked).resize(size[::-1], Image.Resampling.NEAREST))


def _defects(image: Image.Image, is_jpeg: bool) -> np.ndarray | None:
    """The background is transparent, or black, or else the colour around the mask's edge."""
    is_deep = image.mode.startswith(("I", "F"))
    colours = np.atleast_3d(np.asarray(image if is_deep else image.convert("RGBA")))
    if not is_deep:
        colours, alpha = colours[..., :3], colours[..., 3]
        if not alpha.all():  # A mask that was painted on a transparent layer is its alpha channel.
            return alpha > 0
    has_one_colour = (colours == colours[0, 0]).all()
    if image.mode == "P" and has_one_colour:  # Class numbers that were saved with no palette.
        colours = np.atleast_3d(np.asarray(image))

    not_black = _differs(colours, np.zeros(1), is_jpeg)
    edge = np.median(_border(colours), axis=0)
    not_edge = _differs(colours, edge, is_jpeg)
    edge_share = 1 - _border(not_edge).mean()
    if not not_black.all():
        # A large defect may reach the edge. One that lies all round it may be the background.
        is_doubtful = edge_share >= _SURROUNDS and _border(not_black).mean() >= _SURROUNDS
        return None if is_doubtful else not_black
    if not not_edge.any():  # One grey or white all over marks the whole image.
        return not_black if np.ptp(edge) == 0 else None
    return not_edge if edge_share > 0.5 else None


def _differs(colours: np.ndarray, colour: np.ndarray, is_jpeg: bool) -> np.ndarray:
    distance = np.abs(colours - colour.astype(np.float32)).max(2)
    # JPEG blurs a defect's edges, so only what is nearer to its colour counts.
    return np.asarray(distance > (max(distance.max() / 2, _MIN_JPEG_NOISE) if is_jpeg else 0))


def _border(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
