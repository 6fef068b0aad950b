"""Checking the images that a probe is fitted on, and what it remembers of them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError, require, some, warn
from tau_probe.core.spellings import Spellings
from .batches import FittingSet
from .scorers.base import MAX_BANK_ROWS

RANDOM_PICKS = ("", "random")


@dataclass(frozen=True)
class FittedImages:
    """`digests` identify every fitted image. `sample` holds a bounded number, junk included."""

    digests: Tensor = field(default_factory=lambda: torch.empty(0, 32, dtype=torch.uint8))
    sample: Embeddings = field(default_factory=lambda: Embeddings.concatenate([]))

    def identities(self) -> set[str]:
        return {row.tobytes().hex() for row in self.digests.numpy()}

    def check_unseen(self, embeddings: Embeddings, role: str) -> None:
        fitted = self.identities()
        keys = embeddings.identities()
        seen = [embeddings.name(row) for row, key in enumerate(keys) if key in fitted]
        if seen:
            raise TauProbeError(
                f"{len(seen):,} of the {role} images were also fitted on, which would flatter the "
                f"probe: {some(seen)}. Remove them from one of the two."
            )


@dataclass(frozen=True)
class SortedImages:
    """The images given to `fit`, sorted into those to fit on and those left out."""

    known: FittingSet
    classes: list[str]
    fair: Tensor  # the rows that were sampled as future images will be; only they calibrate
    fitted_images: FittedImages
    left_out: Counter[str]

    def summary(self) -> dict[str, Any]:
        counts = dict(zip(self.classes, self.known.targets.bincount().tolist(), strict=False))
        return {"images": len(self.known), "class_counts": counts, "left_out": dict(self.left_out)}


def check_finite(embeddings: Embeddings) -> None:
    bad = embeddings.non_finite().nonzero()[:, 0].tolist()
    if bad:
        raise TauProbeError(
            f"{len(bad):,} images have NaN or infinite features: "
            f"{some([embeddings.name(row) for row in bad])}. If a backbone made them, try "
            "--precision fp32."
        )


def distinct_rows(embeddings: Embeddings) -> list[int]:
    """One row for each image, a labelled copy if there is one. Two labels for one is an error."""
    spell = Spellings()
    for label, row in {label: row for row, label in enumerate(embeddings.labels)}.items():
        spell(label, embeddings.name(row))
    kept: dict[str, int] = {}
    for row, key in enumerate(embeddings.identities()):
        first = kept.setdefault(key, row)
        earlier, label = embeddings.labels[first], embeddings.labels[row]
        if earlier is None:
            kept[key] = row if label else first
        elif label not in (None, earlier):
            raise TauProbeError(
                f"One image has two labels: {embeddings.name(first)} is {earlier!r}, and its copy "
                f"{embeddings.name(row)} is {label!r}. Remove one."
            )
    return sorted(kept.values())


def sort_images(embeddings: Embeddings, seed: int) -> SortedImages:
    check_finite(embeddings)
    labels = embeddings.labels
    distinct = distinct_rows(embeddings)
    classes = sorted({label for label in labels if label and label != JUNK})
    junk = [row for row in distinct if labels[row] == JUNK]
    rows = [row for row in distinct if labels[row] != JUNK and (labels[row] or not classes)]
    require(rows, "There are no images to fit on" + (" but junk." if junk else "."))
    unlabelled = len(distinct) - len(rows) - len(junk)
    if unlabelled:
        warn(f"{unlabelled:,} images have no label and are left out, as the others have one.")
    copies = len(labels) - len(distinct)
    left_out = +Counter({"copy of another image": copies, "no label": unlabelled, JUNK: len(junk)})
    used = embeddings if len(rows) == len(embeddings) else embeddings[rows]
    number = {name: index for index, name in enumerate(classes)}
    targets = torch.tensor([number.get(label or "", 0) for label in used.labels])
    known = FittingSet(used.outputs, targets, len(classes), seed)
    fair = torch.tensor([picked in RANDOM_PICKS for picked in used.picked])
    identities = embeddings.identities()
    digests = np.frombuffer(bytes.fromhex("".join(identities[r] for r in rows + junk)), np.uint8)
    sampled = [rows[i] for i in known.sample(MAX_BANK_ROWS).tolist()] + junk[:MAX_BANK_ROWS]
    sample = embeddings[sampled]
    sample.extras = {}
    fitted = FittedImages(torch.from_numpy(digests.reshape(-1, 32).copy()), sample)
    return SortedImages(known, classes, fair, fitted, left_out)
