"""The demo's images: the handwritten digits and sample photos that scikit-learn ships."""

from pathlib import Path

import numpy as np
from PIL import Image

from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import write_text

KNOWN_DIGITS, NEW_DIGITS = range(6), (6, 7)
_TRAIN_A_DIGIT, _POOL_A_DIGIT, _CROPS_A_PHOTO = 30, 15, 8
_MARKER = "ABOUT.txt"
_ABOUT = """Written by `tau-probe demo`, from images that scikit-learn ships.
Digits: Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, UCI), CC BY 4.0.
Photos: china.jpg by danielbuechele and flower.jpg by vultilion (Flickr), CC BY 2.0.
"""


def claim(folder: Path, about: str) -> None:
    """Mark `folder` as this demo's, unless it holds anything else."""
    ours = (folder / _MARKER).is_file() and (folder / _MARKER).read_bytes() == about.encode()
    if folder.exists() and not ours and (folder.is_file() or any(folder.iterdir())):
        raise TauProbeError(f"{folder} exists and is not an earlier demo. Name another folder.")
    write_text(folder / _MARKER, about)


def write_demo(folder: Path) -> None:
    """`train/<digit>/` has the known digits; `pool/` adds two more digits and photo crops."""
    from sklearn.datasets import load_digits, load_sample_images

    claim(folder, _ABOUT)
    random = np.random.default_rng(0)
    digits = load_digits()
    for digit in (*KNOWN_DIGITS, *NEW_DIGITS):
        drawings = random.permutation(digits.images[digits.target == digit])
        for index, ink in enumerate(drawings[: _POOL_A_DIGIT + _TRAIN_A_DIGIT]):
            image = Image.fromarray((255 - ink * 255 / 16).astype(np.uint8))
            image = image.resize((64, 64), Image.Resampling.BICUBIC)
            if index < _POOL_A_DIGIT:
                kind = "known" if digit in KNOWN_DIGITS else "new"
                save(image, folder / "pool" / f"{kind}-{digit}-{index:02d}.png")
            elif digit in KNOWN_DIGITS:
                save(image, folder / "train" / str(digit) / f"{index:02d}.png")
    for number, photo in enumerate(load_sample_images().images):
        for index in range(_CROPS_A_PHOTO):
            top, left = (random.integers(side - 224) for side in photo.shape[:2])
            crop = Image.fromarray(photo[top : top + 224, left : left + 224])
            save(crop, folder / "pool" / f"photo-{number}-{index:02d}.png")


def save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
