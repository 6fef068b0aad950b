"""What a probe remembers of its images, so that it can refit and can recognise them again."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.duplicates import duplicates_of_known
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError, require, some
from .diagnostics import (
    ClassesMissingFromCalibration,
    Diagnostic,
    NearDuplicatesLeftOut,
    RefittedOnSample,
)
from .scorers.base import MAX_BANK_ROWS

_MAX_VALUES_KEPT = 1 << 25  # 128 MB of float32, which bounds a probe's size


class MostlyDuplicatesError(TauProbeError):
    """Images that should be new are mostly near-duplicates of fitted ones."""


def _no_images() -> Embeddings:
    return Embeddings.concatenate([])


@dataclass(frozen=True)
class FittedImages:
    """`digests` identify every fitted image. `sample` holds a bounded number, junk included.

    `sample` and the separate `calibration` images keep every output, so that `update` can refit.
    """

    digests: Tensor = field(default_factory=lambda: torch.empty(0, 32, dtype=torch.uint8))
    sample: Embeddings = field(default_factory=_no_images)
    calibration: Embeddings = field(default_factory=_no_images)

    def identities(self) -> set[str]:
        return {row.tobytes().hex() for row in self.digests.numpy()}

    def joined_by(
        self, new: Embeddings, inputs: list[str]
    ) -> tuple[Embeddings, Embeddings | None, list[Diagnostic]]:
        """The images to fit on and to calibrate on, once `new` is added."""
        self._check_can_add(new, inputs)
        added = set(new.identities())
        kept, withheld = _without(self.sample, added), _without(self.calibration, added)
        diagnostics: list[Diagnostic] = []
        if len(self.sample) < len(self.digests):
            diagnostics.append(RefittedOnSample(len(self.sample), len(self.digests)))
        new_classes = _classes_of(new) - _classes_of(self.sample)
        if len(withheld) and new_classes:
            diagnostics.append(ClassesMissingFromCalibration(sorted(new_classes)))
        images = Embeddings.concatenate([kept, new])
        return images, withheld if len(withheld) else None, diagnostics

    def _check_can_add(self, new: Embeddings, inputs: list[str]) -> None:
        require(len(self.sample), "This probe was fitted on no images, so fit a new one instead.")
        missing = [name for name in inputs if name not in self.sample.outputs]
        require(
            not missing,
            f"This probe keeps no {some(missing)} of its images, so it cannot be updated. Fit it "
            "again, on all the images.",
        )
        if not _classes_of(self.sample):
            require(
                not _classes_of(new),
                "The probe has no classes, so new images must be unlabelled, or labelled _junk.",
            )
        elif set(new.labels) != {JUNK}:
            require(
                _classes_of(new),
                "The probe has classes, and the new images have no labels. Put them in class "
                "folders.",
            )

    def check_unseen(self, embeddings: Embeddings, role: str) -> None:
        fitted = self.identities()
        keys = embeddings.identities()
        seen = [embeddings.name(row) for row, key in enumerate(keys) if key in fitted]
        if seen:
            raise TauProbeError(
                f"{len(seen):,} of the {role} images were also fitted on, which would flatter the "
                f"probe: {some(seen)}. Remove them from one of the two."
            )

    def without_near_duplicates(
        self, images: Embeddings, role: str
    ) -> tuple[Embeddings, list[Diagnostic]]:
        """Hashes catch a fitted file. This catches the same picture saved another way."""
        if len(self.sample) < 2:
            return images, []
        targets = np.unique([label or "" for label in self.sample.labels], return_inverse=True)[1]
        repeated = duplicates_of_known(
            images.features, self.sample.features, torch.from_numpy(targets)
        )
        if not repeated.any():
            return images, []
        paths = [images.name(row) for row in repeated.nonzero()[:, 0].tolist()]
        found = NearDuplicatesLeftOut(role, paths)
        if 2 * len(paths) > len(images):
            raise MostlyDuplicatesError(f"{found.cause()} Use other images.")
        return images[~repeated], [found]


def rows_to_keep(images: Embeddings) -> int:
    """How many rows of this width a probe keeps."""
    width = sum(value[0].numel() for value in images.pooled().outputs.values())
    return min(MAX_BANK_ROWS, max(_MAX_VALUES_KEPT // width, 1))


def digests_of(identities: list[str]) -> Tensor:
    """SHA-256 hashes in hex as uint8 [N, 32]."""
    content = bytes.fromhex("".join(identities))
    return torch.from_numpy(np.frombuffer(content, np.uint8).reshape(-1, 32).copy())


def _without(images: Embeddings, identities: set[str]) -> Embeddings:
    return images[[row for row, key in enumerate(images.identities()) if key not in identities]]


def _classes_of(images: Embeddings) -> set[str]:
    return {label for label in images.labels if label and label != JUNK}
