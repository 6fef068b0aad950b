"""The images that a probe keeps, as tensors and JSON, and back."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tau_probe.core.embeddings import Embeddings
from tau_probe.data.tables.paths import PathWriter, locate
from tau_probe.detect.fitted_images import FittedImages

_COLUMNS = ("labels", "hashes", "picked", "groups")


def stored(images: FittedImages, folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    relative = PathWriter(folder)
    tensors, texts = {"fitted.digests": images.digests}, {}
    for role, each in (("fitted", images.sample), ("withheld", images.calibration)):
        tensors |= {f"{role}.{name}": value for name, value in each.outputs.items()}
        texts[role] = {name: getattr(each, name) for name in _COLUMNS}
        texts[role]["paths"] = list(map(relative, each.paths))
    return tensors, texts


def restored(tensors: dict[str, Tensor], texts: dict[str, Any], folder: Path) -> FittedImages:
    digests = tensors.pop("fitted.digests")

    def images(role: str) -> Embeddings:
        outputs = {k.partition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{role}.")}
        columns = dict(texts.get(role, {}))
        columns["paths"] = [
            p and locate(p, folder, as_typed=False) for p in columns.get("paths", [])
        ]
        return Embeddings(outputs.pop("features", torch.empty(0, 0)), extras=outputs, **columns)

    return FittedImages(digests, images("fitted"), images("withheld"))
