"""What notebooks hold: a DataFrame, a torch Dataset or DataLoader, a Hugging Face Dataset."""

import bisect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data

from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike
from tau_probe.core.rows import metadata_in
from tau_probe.data.decode.raster import pixel_scale
from tau_probe.data.file_list import FileList
from tau_probe.data.frames import with_frames
from tau_probe.data.hub_columns import LabelColumn, class_name
from tau_probe.data.items import Item
from tau_probe.data.stacks import with_pages
from tau_probe.data.tables.items import PATH_COLUMNS, row_items
from tau_probe.data.tables.paths import locate_ref
from tau_probe.data.tables.reader import cells_as_text
from .memory import IN_MEMORY, HeldImages, array_content, channels_last, contents, held_item

_IMAGE_KEYS = ("image", "img", "pixel_values", "jpg", "png")
_LABEL_KEYS = ("label", "labels", "target", "cls")


def is_collection(data: Any) -> bool:
    return (
        isinstance(data, torch_data.Dataset | torch_data.DataLoader)
        or _is_a(data, "pandas", "DataFrame")
        or _is_a(data, "datasets", "Dataset", "IterableDataset")
    )


def held_collection(data: Any, *, labelled: bool, root: PathLike | None, fps: float) -> HeldImages:
    if _is_a(data, "pandas", "DataFrame"):
        return _of_frame(data, labelled, root or "", fps)
    if _is_a(data, "datasets", "Dataset", "IterableDataset"):
        return _of_hub_dataset(data, labelled, root or "")
    return _of_torch(data, labelled, root or "")


def _is_a(data: Any, module: str, *names: str) -> bool:
    """`isinstance` without an import: if the module is not loaded, it made no such object."""
    return any(isinstance(data, getattr(sys.modules.get(module), name, ())) for name in names)


def _of_frame(frame: Any, labelled: bool, root: PathLike, fps: float) -> HeldImages:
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

    return _listed(
        with_frames(row_items("The DataFrame", rows, headings, root, labelled, "row"), fps)
    )


def _listed(items: Iterable[Item]) -> HeldImages:
    files = FileList(with_pages(items))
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
        lambda: with_pages(_of_row(row, candidates[0], labels, root) for row in dataset),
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
    return replace(_item(row[column], root), label=label, **metadata_in(row, own=[column]))


def _item(image: Any, root: PathLike) -> Item:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path")
    if image is None:
        return Item("", error="the row holds no image")
    if isinstance(image, str | os.PathLike):
        return Item.at(locate_ref(os.fspath(image), root))
    if not isinstance(image, IN_MEMORY) or getattr(image, "ndim", 0) > 3:
        raise TauProbeError(f"Each row must hold one image, not this {type(image).__name__}.")
    return held_item(next(contents(image)))


def _of_torch(data: Any, labelled: bool, root: PathLike) -> HeldImages:
    dataset: Any = data.dataset if isinstance(data, torch_data.DataLoader) else data

    def item(sample: Any, base: Any) -> Item:
        """`base` is the data set that made the sample, and knows its classes and transform."""
        image, target = _image_and_target(sample)
        if isinstance(image, Tensor) and image.is_floating_point():
            image = _pixels(image, _normalisation(base))
        label = class_name(target, _classes(base), "The Dataset") if labelled else None
        return replace(_item(image, root), label=label)

    if dataset is not data and not _takes_every_sample(data):
        base = _common_base(dataset, labelled)
        return HeldImages(
            None, lambda: (item(each, base) for batch in data for each in _unbatched(data, batch))
        )
    if isinstance(dataset, torch_data.IterableDataset):
        return HeldImages(None, lambda: (item(each, b) for b in _bases(dataset) for each in b))

    def at(row: int) -> Item:
        base, place = _origin(dataset, row)
        if _is_plain_image_folder(base):
            path, target = base.samples[place]
            return item((os.path.abspath(path), target), base)
        return item(dataset[row], base)

    rows = range(len(dataset))
    if all(map(_is_plain_image_folder, _bases(dataset))):
        return _listed(map(at, rows))
    return HeldImages(len(rows), lambda: with_pages(map(at, rows)))


def _origin(dataset: Any, row: int) -> tuple[Any, int]:
    """The data set that a row of a subset or a sum comes from, and its place there."""
    if isinstance(dataset, torch_data.Subset):
        return _origin(dataset.dataset, int(dataset.indices[row]))
    if isinstance(dataset, torch_data.ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, row)
        return _origin(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
    return dataset, row


def _bases(dataset: Any) -> list[Any]:
    if isinstance(dataset, torch_data.Subset):
        return _bases(dataset.dataset)
    if isinstance(dataset, torch_data.ConcatDataset | torch_data.ChainDataset):
        return [base for part in dataset.datasets for base in _bases(part)]
    return [dataset]


def _common_base(dataset: Any, labelled: bool) -> Any:
    """A batch does not say which data set each sample is from, so they must all be alike."""
    bases = _bases(dataset)
    kinds = {repr((_classes(base) if labelled else None, _normalisation(base))) for base in bases}
    if len(kinds) > 1:
        raise TauProbeError(
            "The DataLoader mixes data sets that differ in their classes or normalisation. Pass "
            "`loader.dataset`, or a Subset of it."
        )
    return bases[0]


def _takes_every_sample(loader: Any) -> bool:
    """If it does, its data set is read in its place: in order, and with no last batch dropped."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_whole = isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler)
    is_plain = loader.collate_fn in (torch_data.default_collate, torch_data.default_convert)
    return is_plain and is_whole and len(sampler) == len(loader.dataset)


def _is_plain_image_folder(dataset: Any) -> bool:
    """An ImageFolder that alters nothing is read by its paths, so that the rows have names."""
    library = sys.modules.get("torchvision.datasets.folder")
    if library is None or type(dataset) is not library.ImageFolder:
        return False
    is_plain = not (dataset.transform or dataset.target_transform)
    return is_plain and dataset.loader is library.default_loader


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


def _classes(dataset: Any) -> Any:
    return None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)


def _normalisation(dataset: Any) -> Any:
    """The step, if any, that has a `mean` and a `std`, as torchvision's Normalize has."""
    transform = getattr(dataset, "transform", None)
    steps = getattr(transform, "transforms", [transform])
    return next((step for step in steps if hasattr(step, "mean") and hasattr(step, "std")), None)


def _pixels(image: Tensor, normalised: Any) -> Any:
    """Undo Normalize and ToTensor."""
    pixels = channels_last(image)[0]
    if normalised is not None:
        pixels = pixels * np.ravel(normalised.std) + np.ravel(normalised.mean)
    if pixel_scale(pixels) == 1:
        pixels = (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return array_content(pixels)
