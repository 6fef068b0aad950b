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
from .duplicates import copies_among
from .scorers.base import MAX_BANK_ROWS

RANDOM_PICKS = ("", "random")
_VALUES_KEPT = 1 << 25


class MostlyCopiesError(TauProbeError):
    """Images that should be new are mostly near-copies of fitted ones."""


@dataclass(frozen=True)
class FittedImages:
    """`digests` identify every fitted image. `sample` holds a bounded number, junk included.

    `sample` and the separate `calibration` images keep every output, so that `update` can refit.
    """

    digests: Tensor = field(default_factory=lambda: torch.empty(0, 32, dtype=torch.uint8))
    sample: Embeddings = field(default_factory=lambda: Embeddings.concatenate([]))

    calibration: Embeddings = field(default_factory=lambda: Embeddings.concatenate([]))

    def identities(self) -> set[str]:
        return {row.tobytes().hex() for row in self.digests.numpy()}

    def joined_by(self, new: Embeddings, inputs: list[str]) -> tuple[Embeddings, Embeddings | None]:
        """The images to fit on and to calibrate on, once `new` is added."""
        require(len(self.sample), "This probe was fitted on no images, so fit a new one instead.")
        missing = [name for name in inputs if name not in self.sample.outputs]
        require(
            not missing,
            f"This probe keeps no {some(missing)} of its images, so it cannot be updated. Fit it "
            "again, on all the images.",
        )
        labelled = [any(x not in (None, JUNK) for x in each.labels) for each in (self.sample, new)]
        require(
            labelled[0] == labelled[1] or set(new.labels) == {JUNK},
            "The probe has classes, and the new images have no labels. Put them in class folders."
            if labelled[0]
            else "The probe has no classes, so new images must be unlabelled, or labelled _junk.",
        )
        if len(self.sample) < len(self.digests):
            warn(
                f"The probe keeps {len(self.sample):,} of its {len(self.digests):,} images, and is "
                "refitted on those. Fit again if you still have them all."
            )
        added = set(new.identities())
        kept, withheld = (
            each[[row for row, key in enumerate(each.identities()) if key not in added]]
            for each in (self.sample, self.calibration)
        )
        if len(withheld) and (fresh := set(new.labels) - {*self.sample.labels, None, JUNK}):
            warn(
                f"The calibration images hold no {some(sorted(map(str, fresh)))}. Run `tau-probe "
                "calibrate` on images of every class."
            )
        return Embeddings.concatenate([kept, new]), withheld if len(withheld) else None

    def check_unseen(self, embeddings: Embeddings, role: str) -> None:
        fitted = self.identities()
        keys = embeddings.identities()
        seen = [embeddings.name(row) for row, key in enumerate(keys) if key in fitted]
        if seen:
            raise TauProbeError(
                f"{len(seen):,} of the {role} images were also fitted on, which would flatter the "
                f"probe: {some(seen)}. Remove them from one of the two."
            )

    def without_near_copies(self, images: Embeddings, role: str) -> Embeddings:
        """Hashes catch a fitted file. This catches its picture, saved another way."""
        if len(self.sample) < 2:
            return images
        targets = np.unique([label or "" for label in self.sample.labels], return_inverse=True)[1]
        copied = copies_among(images.features, self.sample.features, torch.from_numpy(targets))
        names = [images.name(row) for row in copied.nonzero()[:, 0].tolist()]
        said = (
            f"{len(names):,} of the {role} images are near-copies of fitted ones, which would "
            f"flatter the probe: {some(names)}."
        )
        if 2 * len(names) > len(images):
            raise MostlyCopiesError(f"{said} Use other images.")
        if names:
            warn(f"{said} They are left out.")
        return images[~copied] if names else images


@dataclass(frozen=True)
class SortedImages:
    """The images given to `fit`, sorted into those to fit on and those left out."""

    known: FittingSet
    classes: list[str]
    fair: Tensor  # the rows that were sampled as future images will be; only they calibrate
    images: Embeddings  # those of `known`
    junk: Embeddings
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


def calibration_images(images: Embeddings, fitted: FittedImages) -> Embeddings:
    check_finite(images)
    images = images[[row for row in distinct_rows(images) if images.labels[row] != JUNK]]
    require(len(images), "The calibration data holds no images.")
    fitted.check_unseen(images, "calibration")
    if chosen := sum(picked not in RANDOM_PICKS for picked in images.picked):
        warn(f"{chosen} calibration images were chosen by a strategy, so are no fair sample.")
    return fitted.without_near_copies(images, "calibration")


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
    limit = room_for(embeddings)
    sample = embeddings[
        [rows[i] for i in known.sample(max(limit, len(classes))).tolist()] + junk[:limit]
    ]
    fitted = FittedImages(torch.from_numpy(digests.reshape(-1, 32).copy()), sample.pooled())
    return SortedImages(known, classes, fair, used, embeddings[junk], fitted, left_out)


def room_for(images: Embeddings) -> int:
    """How many such rows a probe keeps."""
    width = sum(value[0].numel() for value in images.pooled().outputs.values())
    return min(MAX_BANK_ROWS, max(_VALUES_KEPT // width, 1))
