"""What notebooks hold: a DataFrame, a torch Dataset or DataLoader, a Hugging Face Dataset."""

import os
import sys
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data

from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike
from tau_probe.core.rows import label_text, metadata_in
from tau_probe.data.file_list import FileList
from tau_probe.data.hub_columns import LabelColumn
from tau_probe.data.items import Item
from tau_probe.data.tables.items import PATH_COLUMNS, row_items
from tau_probe.data.tables.paths import locate_ref
from tau_probe.data.tables.reader import cells_as_text
from .memory import IN_MEMORY, OVERSHOOT, HeldImages, array_content, channels_last, contents

_IMAGE_KEYS = ("image", "img", "pixel_values", "jpg", "png")
_LABEL_KEYS = ("label", "labels", "target", "cls")


def is_collection(data: Any) -> bool:
    return (
        isinstance(data, torch_data.Dataset | torch_data.DataLoader)
        or _is_a(data, "pandas", "DataFrame")
        or _is_a(data, "datasets", "Dataset", "IterableDataset")
    )


def held_collection(data: Any, *, labelled: bool, root: PathLike | None) -> HeldImages:
    if _is_a(data, "pandas", "DataFrame"):
        return _of_frame(data, labelled, root or "")
    if _is_a(data, "datasets", "Dataset", "IterableDataset"):
        return _of_hub_dataset(data, labelled, root or "")
    return _of_torch(data, labelled, root or "")


def _is_a(data: Any, module: str, *names: str) -> bool:
    """`isinstance` without an import: if the module is not loaded, it made no such object."""
    return any(isinstance(data, getattr(sys.modules.get(module), name, ())) for name in names)


def _of_frame(frame: Any, labelled: bool, root: PathLike) -> HeldImages:
    headings = {str(name).strip().lower(): str(name).strip() for name in frame.columns}
    if len(headings) < len(frame.columns):
        raise TauProbeError("Two columns of the DataFrame have the same name. Rename one.")
    cells = frame.astype(object).where(frame.notna(), None).set_axis(list(headings), axis=1)
    records = cells.to_dict("records")
    pictures = [name for name in headings if records and _is_picture(records[0][name])]
    if pictures and "path" not in headings:
        column = next((name for name in _IMAGE_KEYS if name in pictures), pictures[0])
        labels = LabelColumn.find("The DataFrame", list(headings), {}) if labelled else None
        return HeldImages(
            len(records), lambda: (_of_row(row, column, labels, root) for row in records)
        )
    if not headings.keys() & set(PATH_COLUMNS):
        raise TauProbeError(
            f"The DataFrame needs a column `path` or `image`. It has {some(list(headings), 6)}. "
            "For features, pass `frame.to_numpy()`."
        )

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        for number, record in enumerate(records):
            yield number, cells_as_text(f"The DataFrame, row {number}", record.items())

    files = FileList(row_items("The DataFrame", rows, headings, root, labelled, "row"))
    return HeldImages(None if files.archives else files.files, lambda: iter(files))


def _of_hub_dataset(dataset: Any, labelled: bool, root: PathLike) -> HeldImages:
    dataset = dataset.with_format(None)
    features = dataset.features.to_dict() if dataset.features else {}
    columns = list(features or next(iter(dataset), {}))
    images = [n for n, about in features.items() if isinstance(about, dict) and _is_image(about)]
    candidates = [n for n in (*_IMAGE_KEYS, *images, *PATH_COLUMNS) if n in (images or columns)]
    if not candidates:
        raise TauProbeError(f"The Dataset has no column of images. It has {some(columns, 6)}.")
    for name in images:  # Their bytes go through the one image reader, as a file's do.
        dataset = dataset.cast_column(name, sys.modules["datasets"].Image(decode=False))
    labels = LabelColumn.find("The Dataset", columns, features) if labelled else None
    return HeldImages(
        len(dataset) if isinstance(dataset, Sized) else None,
        lambda: (_of_row(row, candidates[0], labels, root) for row in dataset),
    )


def _is_image(feature: Mapping[str, Any]) -> bool:
    return feature.get("_type") == "Image"


def _is_picture(cell: Any) -> bool:
    if isinstance(cell, np.ndarray | Tensor):
        return cell.ndim > 1
    return isinstance(cell, IN_MEMORY) or (isinstance(cell, dict) and "bytes" in cell)


def _of_row(
    row: Mapping[str, Any], column: str, labels: LabelColumn | None, root: PathLike
) -> Item:
    label = (labels.of(row) or None) if labels else None
    return replace(_item(row[column], root), label=label, **metadata_in(row))


def _item(image: Any, root: PathLike) -> Item:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path")
    if image is None:
        return Item("", error="the row holds no image")
    if isinstance(image, str | os.PathLike):
        return Item.at(locate_ref(os.fspath(image), root))
    if not isinstance(image, IN_MEMORY) or getattr(image, "ndim", 0) > 3:
        raise TauProbeError(f"Each row must hold one image, not this {type(image).__name__}.")
    return Item("", content=next(contents(image)))


def _of_torch(data: Any, labelled: bool, root: PathLike) -> HeldImages:
    dataset = data.dataset if isinstance(data, torch_data.DataLoader) else data
    base = dataset
    while isinstance(base, torch_data.Subset):
        base = base.dataset
    classes = None if getattr(base, "target_transform", None) else getattr(base, "classes", None)
    undo = _normalisation(getattr(base, "transform", None))

    def item(sample: Any) -> Item:
        image, target = _image_and_target(sample)
        if isinstance(image, Tensor) and image.is_floating_point():
            image = _pixels(image, undo)
        return replace(_item(image, root), label=_class_name(target, classes) if labelled else None)

    if dataset is not data and not _takes_every_sample(data):
        return HeldImages(
            None, lambda: (item(each) for batch in data for each in _unbatched(data, batch))
        )
    if isinstance(dataset, torch_data.IterableDataset):
        return HeldImages(None, lambda: map(item, dataset))
    files = _files_of(dataset)
    samples: Any = dataset if files is None else files
    return HeldImages(len(samples), lambda: (item(samples[row]) for row in range(len(samples))))


def _takes_every_sample(loader: Any) -> bool:
    """If it does, its data set is read in its place: in order, and with no last batch dropped."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_whole = isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler)
    is_plain = loader.collate_fn in (torch_data.default_collate, torch_data.default_convert)
    return is_plain and is_whole and len(sampler) == len(loader.dataset)


def _files_of(dataset: Any) -> list[tuple[str, int]] | None:
    """An ImageFolder that alters nothing is read by its paths, so that the rows have names."""
    if isinstance(dataset, torch_data.Subset):
        files = _files_of(dataset.dataset)
        return None if files is None else [files[row] for row in dataset.indices]
    library = sys.modules.get("torchvision.datasets.folder")
    if library is None or type(dataset) is not library.ImageFolder:
        return None
    is_plain = not (dataset.transform or dataset.target_transform)
    if not is_plain or dataset.loader is not library.default_loader:
        return None
    return [(os.path.abspath(path), target) for path, target in dataset.samples]


def _unbatched(loader: Any, batch: Any) -> Iterator[Any]:
    if loader.batch_sampler is None:
        return iter([batch])
    images, targets = _image_and_target(batch)
    return iter(images) if targets is None else zip(images, targets, strict=True)


def _image_and_target(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        key = next((key for key in (*_IMAGE_KEYS, "path") if key in sample), None)
        if key is None:
            raise TauProbeError(f"A sample needs a key `image`. It has {some(list(sample), 6)}.")
        return sample[key], next((sample[key] for key in _LABEL_KEYS if key in sample), None)
    if isinstance(sample, tuple | list):
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def _class_name(target: Any, classes: list[str] | None) -> str | None:
    if isinstance(target, np.ndarray | np.generic | Tensor) and np.prod(target.shape) == 1:
        target = target.item()
    if not isinstance(target, str | int | float | None):
        raise TauProbeError(
            f"A sample's target must be one class, not this {type(target).__name__}. Give the "
            "images alone, or their classes as `labels`."
        )
    if target == -1:
        return None
    if classes is not None and isinstance(target, int) and 0 <= target < len(classes):
        return label_text(classes[target])
    return label_text(target)


def _normalisation(transform: Any) -> Any:
    """The step, if any, that has a `mean` and a `std`, as torchvision's Normalize has."""
    steps = getattr(transform, "transforms", [transform])
    return next((step for step in steps if hasattr(step, "mean") and hasattr(step, "std")), None)


def _pixels(image: Tensor, normalised: Any) -> Any:
    """Undo Normalize and ToTensor."""
    pixels = channels_last(image)[0]
    if normalised is not None:
        pixels = pixels * np.ravel(normalised.std) + np.ravel(normalised.mean)
    if pixels.min() >= -OVERSHOOT and pixels.max() <= 1 + OVERSHOOT:
        pixels = (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return array_content(pixels)
