"""The images that a probe keeps, as tensors and JSON, and back."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.labels import StoredName
from tau_probe.core.rows import PLURALS, TIME, USER_COLUMNS, Rows
from tau_probe.data.tables.paths import PathWriter, locate_all
from tau_probe.detect.fitted_images import FittedImages


def stored(images: FittedImages, folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    relative = PathWriter(folder)
    tensors = {"fitted.digests": images.digests, "fitted.sources": images.sources}
    texts: dict[str, Any] = {}
    for role, each in (("fitted", images.sample), ("withheld", images.calibration)):
        tensors |= {f"{role}.{name}": value for name, value in each.outputs.items()}
        # A probe is shared, so of the user's columns it keeps only what its splits need.
        times = [
            json.dumps({TIME: str(at[TIME])}) if TIME in at else "" for at in each.rows.places()
        ]
        rows = each.rows.replace(path=map(relative, each.paths), user_columns=times)
        texts[role] = {PLURALS[name]: column for name, column in rows.columns.items()}
        if not any(times):
            del texts[role][USER_COLUMNS]
    return tensors, texts


def restored(tensors: dict[str, Tensor], texts: dict[str, Any], folder: Path) -> FittedImages:
    digests, sources = tensors.pop("fitted.digests"), tensors.pop("fitted.sources")

    def images(role: str) -> Embeddings:
        outputs = {k.partition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{role}.")}
        features = outputs.pop("features", torch.empty(0, 0))
        saved = texts.get(role, {})
        columns = {name: saved.get(plural, []) for name, plural in PLURALS.items()}
        columns["path"] = locate_all(columns["path"], folder)
        columns["label"] = [label and StoredName(label) for label in columns["label"]]
        return Embeddings.of(features, Rows.from_columns(len(features), columns), outputs)

    return FittedImages(digests, images("fitted"), images("withheld"), sources)
