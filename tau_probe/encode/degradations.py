"""Blur, noise or occlusion of a random strength, from which `tau` learns what loses an image."""

import numpy as np
from PIL import Image, ImageFilter


def degrade(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Pixels are uint8 [H, W, 3]."""
    return (_blur, _noise, _occlude)[random.integers(3)](pixels, random.uniform(), random)


def _blur(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    deviation = min(pixels.shape[:2]) * 0.008 * 8**strength
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(deviation)))


def _noise(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    return random.normal(pixels, 15 * 8**strength).clip(0, 255).astype(np.uint8)


def _occlude(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    sides = np.array(pixels.shape[:2])
    height, width = extent = (sides * np.sqrt(0.15 + 0.7 * strength)).astype(int)
    top, left = random.integers(sides - extent + 1)
    covered = pixels.copy()
    grey = random.choice([0, 128, int(random.integers(256))])
    covered[top : top + height, left : left + width] = grey
    return covered
