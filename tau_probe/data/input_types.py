"""What the public functions take as images."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.files import PathLike
from .urls import public_url


class DataFrame(Protocol):
    """A pandas DataFrame with a column of paths or of images, and perhaps `label` and `group`."""

    @property
    def iloc(self) -> Any: ...


class HubDataset(Protocol):
    """A Hugging Face `Dataset` or `IterableDataset` with a column of images."""

    @property
    def column_names(self) -> Any: ...


OneInput = PathLike | bytes | Image.Image | np.ndarray | Tensor | Embeddings
Images = OneInput | Iterable[OneInput] | DataFrame | HubDataset | Dataset | DataLoader
ImageSets = Images | Mapping[str, Images]


def named_sets(sets: ImageSets | None) -> dict[str, Any]:
    """One data set, a list of paths or a dict, as a dict from names to data sets."""
    if sets is None or isinstance(sets, Mapping):
        return dict(sets or {})
    listed: Any = sets if isinstance(sets, list | tuple) else [sets]
    if not all(isinstance(entry, str | os.PathLike) for entry in listed):
        return {"data": sets}
    paths = [public_url(os.fspath(entry)) for entry in listed]
    names = [os.path.basename(os.path.abspath(path)) for path in paths]
    # `id` is the name of the known images in an evaluation.
    names_clash = len(set(names)) < len(names) or "id" in names
    return dict(zip(paths if names_clash else names, listed, strict=True))
