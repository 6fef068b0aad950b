"""Seeded alterations of an image. The same content and name always give the same pixels."""

import hashlib
import math

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from tau_probe.backbones.preprocessing import Preprocessing

PLAIN = ""
SCRAMBLED = "scrambled"
_TILES_A_SIDE = 8


def augmented_names(seed: int, count: int) -> list[str]:
    return [f"augmented-{seed}-{index}" for index in range(count)]


def render(image: Image.Image, view: str, content: str, preprocessing: Preprocessing) -> np.ndarray:
    if view == PLAIN:
        return preprocessing(image)
    random = np.random.default_rng(list(hashlib.sha256(f"{content}/{view}".encode()).digest()))
    if view == SCRAMBLED:
        return _scramble(preprocessing(image), random)
    return np.asarray(_augment(image, preprocessing, random))


def _augment(
    image: Image.Image, preprocessing: Preprocessing, random: np.random.Generator
) -> Image.Image:
    """SimCLR's views: resized crop, colour jitter, grey, blur and flip."""
    area = random.uniform(0.2, 1) * image.width * image.height
    ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    width = min(image.width, math.sqrt(area * ratio))
    height = min(image.height, math.sqrt(area / ratio))
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    image = image.resize(preprocessing.size[::-1], preprocessing.filter, box)
    if random.random() < 0.8:
        for enhance in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhance(image).enhance(random.uniform(0.6, 1.4))
        hue, saturation, value = image.convert("HSV").split()
        turn = round(random.uniform(-0.1, 0.1) * 256)
        hue = hue.point([(level + turn) % 256 for level in range(256)])
        image = Image.merge("HSV", (hue, saturation, value)).convert("RGB")
    if random.random() < 0.2:
        image = image.convert("L").convert("RGB")
    if random.random() < 0.5:
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2) * image.width / 224))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


def _scramble(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Shuffle a grid of tiles: the colours and textures stay, and the object goes."""
    count = min(_TILES_A_SIDE, *pixels.shape[:2])
    height, width = pixels.shape[0] // count, pixels.shape[1] // count
    grid = pixels[: height * count, : width * count].reshape(count, height, count, width, 3)
    tiles = random.permutation(grid.swapaxes(1, 2).reshape(-1, height, width, 3))
    scrambled = pixels.copy()
    scrambled[: height * count, : width * count] = (
        tiles.reshape(count, count, height, width, 3).swapaxes(1, 2).reshape(-1, width * count, 3)
    )
    return scrambled
