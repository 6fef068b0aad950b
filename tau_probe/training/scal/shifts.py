"""Shifted copies of a test set: the official CIFAR-10-C files, or generated ones."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from tau_probe.core import progress
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.rows import Rows
from tau_probe.core.seeds import derived_seed
from tau_probe.data.items import Item
from tau_probe.encode.corruptions import SMALLEST_SIDE, TYPES, corrupt, corrupting
from tau_probe.encode.views import corrupted_name
from tau_probe.training.feature_set import FeatureSet
from tau_probe.training.image_set import AnySet, ImageSet, allocate
from tau_probe.training.trainer import Trainer

SEVERITIES = (1, 2, 3, 4, 5)
HEADLINE_SEVERITY = 3  # as in the paper's Figure 5
MIXED = "mixed"  # the type of a set that has some images of each
_CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


@dataclass(frozen=True)
class Shifted:
    kind: str
    severity: int  # 0 where the data has none
    images: AnySet


def can_generate() -> bool:
    return importlib.util.find_spec("imagecorruptions") is not None


def generated(test: AnySet, count: int, seed: int) -> Iterator[Shifted]:
    """At ImageNet-C's strengths and the network's input size, so not as CIFAR-10-C's are made."""
    order = np.random.default_rng(seed).permutation(len(test))
    if isinstance(test, FeatureSet):
        yield from _mixed(test, np.resize(order, min(count, len(TYPES) * len(test))))
    else:
        yield from _every_case(test[order[:count]], seed)


def _check_size(size: tuple[int, ...]) -> None:
    require(
        min(size) >= SMALLEST_SIDE,
        f"Shifts need images of {SMALLEST_SIDE} pixels. Pass {argument('shift', 'none')}.",
    )


def _mixed(test: FeatureSet, rows: np.ndarray) -> Iterator[Shifted]:
    """A pretrained backbone is slow, so one set has an equal share of each type, at one severity.

    The shifted images are views, which the feature cache keeps.
    """
    _check_size(test.frozen.encoder.spec.preprocessing.size)
    parts = [
        test[own].seen_as(corrupted_name(kind, HEADLINE_SEVERITY))
        for kind, own in zip(TYPES, np.array_split(rows, len(TYPES)), strict=True)
    ]
    yield Shifted(MIXED, HEADLINE_SEVERITY, FeatureSet.concatenate(parts))


def _every_case(clean: ImageSet, seed: int) -> Iterator[Shifted]:
    pixels = clean.pixels().numpy()
    _check_size(pixels.shape[1:3])
    cases = list(product(TYPES, SEVERITIES))
    store = allocate((len(cases) * len(clean), *pixels.shape[1:]))
    with progress.task("Generating shifts", len(store)) as advance, corrupting(seed):
        for row, ((kind, severity), image) in enumerate(product(cases, pixels)):
            store[row] = corrupt(image, kind, severity, derived_seed(seed, row))
            advance(1)
    for case, rows in zip(cases, np.arange(len(store)).reshape(len(cases), -1), strict=True):
        yield Shifted(*case, ImageSet(store, rows, clean.about))


def is_official(folder: str) -> bool:
    return (Path(folder) / "labels.npy").is_file()


def official(folder: str, count: int, trainer: Trainer) -> Iterator[Shifted]:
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
        if trainer.frozen or trainer.preprocessing.size != (32, 32):
            items = [Item(label=str(labels[r]), content=Image.fromarray(store[r])) for r in rows]
            yield Shifted(kind, severity, trainer.load(items))
        else:
            about = Rows.from_columns(len(rows), {"label": labels[rows]})
            yield Shifted(kind, severity, ImageSet(store, rows, about))
