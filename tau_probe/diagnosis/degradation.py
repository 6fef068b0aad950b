"""Whether some images are blurrier, noisier, darker or brighter than the known ones."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core import metrics
from tau_probe.core.errors import ImageError
from tau_probe.core.rows import Rows
from tau_probe.data.pictures import contents, may_read

_MAX_IMAGES = 60  # of each set: enough for a median, and a bound on time
_MIN_IMAGES = 6
_MAX_SIDE = 224  # What a backbone cannot see is no cause.
_MIN_SIDE = 16
_COARSE_STEP = 4  # pixels
_BLOCK = 4  # pixels a side
# A cause must set nearly every image apart, and move the median by a good factor.
_MIN_AUROC = 0.8
_BLURRED, _NOISY, _DARK, _BRIGHT = 0.5, 1.75, 0.8, 1.15


class Looks(NamedTuple):
    """One value for each image. All are positive, so that they can be compared as ratios."""

    sharpness: np.ndarray
    noise: np.ndarray
    highlights: np.ndarray
    brightness: np.ndarray


def causes_in(known: Rows, others: Rows, preprocessing: Preprocessing) -> list[str] | None:
    """`causes`, for a sample of these files."""
    before = _pictures(known, preprocessing, from_probe=True)
    return causes(before, _pictures(others, preprocessing, from_probe=False) if before else [])


def _pictures(rows: Rows, preprocessing: Preprocessing, *, from_probe: bool) -> list[Image.Image]:
    usable = [n for n, row in enumerate(rows) if may_read(row.path, row.hash, from_probe)]
    rows = rows[usable[:: 1 + len(usable) // _MAX_IMAGES]]
    pictures = []
    for _, content in contents(rows.paths, rows.hashes):
        with suppress(ImageError):
            pictures.append(preprocessing.decode(content, _small, _MAX_SIDE))
    return pictures


def _small(image: Image.Image) -> Image.Image:
    width, height = (min(side, _MAX_SIDE) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def causes(known: list[Image.Image], others: list[Image.Image]) -> list[str] | None:
    """Any of blur, noise, underexposure and overexposure. None if there are too few images."""
    if min(len(known), len(others)) < _MIN_IMAGES:
        return None
    side = max(int(np.median([min(image.size) for image in known])), _MIN_SIDE)
    before, after = (_looks(images, side) for images in (known, others))
    moved = partial(_has_moved, before, after)
    found = {
        "blur": moved("sharpness", _BLURRED),
        "noise": moved("noise", _NOISY),
        # A dark background lowers the mean too, but leaves the highlights.
        "underexposure": moved("highlights", _DARK),
        "overexposure": moved("brightness", _BRIGHT),
    }
    return [name for name, holds in found.items() if holds]


def _has_moved(before: Looks, after: Looks, name: str, factor: float) -> bool:
    """Whether a measure has grown by `factor`, or shrunk by one that is under 1."""
    old, new = getattr(before, name), getattr(after, name)
    if factor < 1:
        old, new, factor = new, old, 1 / factor
    return bool(np.median(new) >= factor * np.median(old)) and metrics.auroc(old, new) >= _MIN_AUROC


def _looks(images: Iterable[Image.Image], side: int) -> Looks:
    resized = (
        image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for image in images
    )
    return Looks(*np.array([_measured(np.asarray(image, np.float32)) for image in resized]).T)


def _measured(colours: np.ndarray) -> tuple[float, float, float, float]:
    pixels = colours[..., 1]  # One band, as mixing them would average noise away.
    # Fine detail over coarse detail, which does not depend on contrast.
    fine = sum(np.square(np.diff(each, 2)).mean() for each in (pixels, pixels.T))
    step = _COARSE_STEP
    coarse = sum(np.square(each[step:] - each[:-step]).mean() for each in (pixels, pixels.T))
    # Immerkaer's filter, in the flattest quarter of the picture, where texture adds least.
    residual = np.abs(np.diff(np.diff(pixels, 2, axis=0), 2, axis=1)) / 6
    count = len(residual) // _BLOCK
    blocks = residual[: count * _BLOCK, : count * _BLOCK].reshape(count, _BLOCK, count, _BLOCK)
    noise = np.quantile(blocks.mean((1, 3)), 0.25)
    # One grey level is added, so that a change too small to see is a small ratio.
    highlights = np.quantile(colours.max(2), 0.99)
    sharpness = (fine + 1e-3) / (coarse + 1e-3)
    return float(sharpness), float(noise + 1), float(highlights + 1), float(colours.mean() + 1)
