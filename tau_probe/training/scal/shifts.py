"""Shifted copies of a test set: the official CIFAR-10-C files, or generated ones."""

import importlib.util
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core import progress
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, import_extra
from tau_probe.core.rows import Rows
from tau_probe.core.seeds import derived_seed
from tau_probe.training.image_set import ImageSet, allocate

TYPES = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "zoom_blur", "gaussian_blur"),
    *("frost", "fog", "spatter", "brightness"),
    *("contrast", "saturate", "elastic_transform", "pixelate"),
)
SEVERITIES = (1, 2, 3, 4, 5)
_CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_TAKE_A_SEED = ("glass_blur", "impulse_noise")  # The others use NumPy's global generator.
_SMALLEST_SIDE = 32  # that imagecorruptions accepts


@dataclass(frozen=True)
class Shifted:
    kind: str
    severity: int  # 0 where the data has none
    images: ImageSet


def can_generate() -> bool:
    return importlib.util.find_spec("imagecorruptions") is not None


def generated(test: ImageSet, count: int, seed: int) -> Iterator[Shifted]:
    """At ImageNet-C's strengths, which are harsher than CIFAR-10-C's."""
    library = import_extra("imagecorruptions", "shift", "Generating shifted images")
    clean = test[np.random.default_rng(seed).permutation(len(test))[:count]]
    pixels = clean.pixels().numpy()
    if min(pixels.shape[1:3]) < _SMALLEST_SIDE:
        raise TauProbeError(
            f"Shifts need images of {_SMALLEST_SIDE} pixels. Pass {argument('shift', 'none')}."
        )
    cases = list(product(TYPES, SEVERITIES))
    store = allocate((len(cases) * len(clean), *pixels.shape[1:]))
    callers_state = np.random.get_state()
    try:
        with progress.task("Generating shifts", len(store)) as advance, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the library's own deprecations
            np.random.seed(seed)
            for row, ((kind, severity), image) in enumerate(product(cases, pixels)):
                own = {"seed": derived_seed(seed, row)} if kind in _TAKE_A_SEED else {}
                store[row] = library.corrupt(image, severity, kind, **own)
                advance(1)
    finally:
        np.random.set_state(callers_state)
    for case, rows in zip(cases, np.arange(len(store)).reshape(len(cases), -1), strict=True):
        yield Shifted(*case, ImageSet(store, rows, clean.about))


def is_official(folder: str) -> bool:
    return (Path(folder) / "labels.npy").is_file()


def official(folder: str, count: int, preprocessing: Preprocessing) -> Iterator[Shifted]:
    """Each `<type>.npy` holds the test set five times over, one severity after another."""
    names = np.array(_CIFAR_CLASSES.split())
    try:
        labels = names[np.load(Path(folder) / "labels.npy")]
        stores = {kind: np.load(Path(folder) / f"{kind}.npy", mmap_mode="r") for kind in TYPES}
    except (OSError, ValueError, IndexError) as error:
        raise TauProbeError(f"{folder} is not a whole copy of CIFAR-10-C: {error}.") from error
    each = len(labels) // len(SEVERITIES)
    for (kind, store), severity in product(stores.items(), SEVERITIES):
        if store.shape != (len(labels), 32, 32, 3) or store.dtype != np.uint8:
            raise TauProbeError(f"{kind}.npy in {folder} is not one 32x32 image for each label.")
        rows = (severity - 1) * each + np.arange(min(count, each))
        about = Rows.from_columns(len(rows), {"label": labels[rows]})
        if preprocessing.size != (32, 32):
            resized = allocate((len(rows), *preprocessing.size, 3))
            for place, row in enumerate(rows):
                resized[place] = preprocessing(Image.fromarray(store[row]))
            yield Shifted(kind, severity, ImageSet(resized, np.arange(len(rows)), about))
        else:
            yield Shifted(kind, severity, ImageSet(store, rows, about))
