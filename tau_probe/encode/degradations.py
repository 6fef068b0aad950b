"""Blur, noise or occlusion of a random strength, from which `tau` learns to spot degraded images.

`strength` runs from 0 to 1. Cached features depend on the numbers here.
"""

import numpy as np
from PIL import Image, ImageFilter


def degrade(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Pixels are uint8 [H, W, 3]."""
    kinds = (_blur, _noise, _occlude)
    degradation = kinds[random.integers(len(kinds))]
    return degradation(pixels, random.uniform(), random)


def _blur(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    """A Gaussian blur, with a standard deviation of 0.8% to 6.4% of the shorter side."""
    deviation = min(pixels.shape[:2]) * 0.008 * 8**strength
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(deviation)))


def _noise(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    """Gaussian noise, with a standard deviation of 15 to 120 levels."""
    return random.normal(pixels, 15 * 8**strength).clip(0, 255).astype(np.uint8)


def _occlude(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    """A black or grey rectangle over 15% to 85% of the picture."""
    sides = np.array(pixels.shape[:2])
    height, width = extent = (sides * np.sqrt(0.15 + 0.7 * strength)).astype(int)
    top, left = random.integers(sides - extent + 1)
    covered = pixels.copy()
    grey = random.choice([0, 128, int(random.integers(256))])
    covered[top : top + height, left : left + width] = grey
    return covered
