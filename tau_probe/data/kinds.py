"""What the public functions take as images."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.files import PathLike

OneInput = PathLike | bytes | Image.Image | np.ndarray | Tensor | Embeddings
Images = OneInput | Iterable[OneInput]
ImageSets = Images | Mapping[str, Images]


def named_sets(sets: ImageSets | None) -> dict[str, Any]:
    """One data set, a list of paths or a dict, as a dict from names to data sets."""
    if sets is None or isinstance(sets, Mapping):
        return dict(sets or {})
    listed: Any = sets if isinstance(sets, list | tuple) else [sets]
    if not all(isinstance(entry, str | os.PathLike) for entry in listed):
        return {"data": sets}
    names = [os.path.basename(os.path.abspath(entry)) for entry in listed]
    clash = len({*names, "id"}) <= len(names)
    return dict(zip(map(os.fspath, listed) if clash else names, listed, strict=True))
