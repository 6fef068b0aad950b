"""Seeded alterations of an image. The same content and name always give the same pixels."""

import hashlib

import numpy as np
import torch
from PIL import Image

from tau_probe.backbones.preprocessing import Preprocessing
from .augment import augment
from .corruptions import corrupt, corrupting
from .degradations import degrade

PLAIN = ""
SCRAMBLED = "scrambled"
_DEGRADED = "degraded"
_TRAINING = "training"
_CORRUPTED = "corrupted"
_TILES_A_SIDE = 8  # Cached features depend on it.


def augmented_names(seed: int, count: int) -> list[str]:
    """All but the last are SimCLR's views, and the last is degraded."""
    return [*(f"view-{seed}-{index}" for index in range(count - 1)), f"{_DEGRADED}-{seed}"]


def training_names(kind: str, flip: bool, count: int) -> list[str]:
    """Views by one kind of `augment`. They take no seed, so that all runs share their features."""
    return [f"{_TRAINING}/{kind}/{'flip' if flip else 'upright'}/{n}" for n in range(count)]


def corrupted_name(kind: str, severity: int) -> str:
    return f"{_CORRUPTED}/{kind}/{severity}"


def render(image: Image.Image, view: str, content: str, preprocessing: Preprocessing) -> np.ndarray:
    """The named view as uint8 [H, W, 3]. `content` is the image's hash, which seeds it."""
    if view == PLAIN:
        return preprocessing(image)
    random = np.random.default_rng(list(hashlib.sha256(f"{content}/{view}".encode()).digest()))
    if view == SCRAMBLED:
        return _scramble(preprocessing(image), random)
    if view.startswith(_DEGRADED):
        return degrade(preprocessing(image), random)
    family, *settings = view.split("/")
    if family == _CORRUPTED:
        with corrupting(seed := int(random.integers(2**32))):
            return corrupt(preprocessing(image), settings[0], int(settings[1]), seed)
    kind, flip = (settings[0], settings[1] == "flip") if family == _TRAINING else ("simclr", True)
    return _augmented(image, kind, flip, preprocessing, random)


def _augmented(
    image: Image.Image,
    kind: str,
    flip: bool,
    preprocessing: Preprocessing,
    random: np.random.Generator,
) -> np.ndarray:
    height, width = preprocessing.size
    if kind.startswith("simclr"):
        # From twice the input's size, so that the smallest crops keep their detail.
        pixels = np.array(image.resize((2 * width, 2 * height), preprocessing.filter))
    else:
        pixels = np.array(preprocessing(image))
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    generator = torch.Generator().manual_seed(int(random.integers(2**63)))
    drawn = augment(planes, kind, flip, generator, (height, width))
    return (drawn[0].permute(1, 2, 0) * 255).round().byte().numpy()


def _scramble(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Shuffle a grid of tiles: this keeps colours and textures, and destroys shapes."""
    count = min(_TILES_A_SIDE, *pixels.shape[:2])
    height, width = pixels.shape[0] // count, pixels.shape[1] // count
    grid = pixels[: height * count, : width * count].reshape(count, height, count, width, 3)
    tiles = random.permutation(grid.swapaxes(1, 2).reshape(-1, height, width, 3))
    scrambled = pixels.copy()
    scrambled[: height * count, : width * count] = (
        tiles.reshape(count, count, height, width, 3).swapaxes(1, 2).reshape(-1, width * count, 3)
    )
    return scrambled
