"""What a probe remembers of its images, so that it can refit and can recognise them again."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require, some
from .diagnostics import Diagnostic, RefittedOnSample
from .scorers.base import MAX_BANK_ROWS
from .splits import randomly_sampled

_MAX_VALUES_KEPT = 1 << 25  # 128 MB of float32, which bounds a probe's size


class Refit(NamedTuple):
    images: Embeddings
    sources: Tensor
    calibration: Embeddings | None
    diagnostics: list[Diagnostic]


def _no_images() -> Embeddings:
    return Embeddings.concatenate([])


@dataclass(frozen=True)
class FittedImages:
    """`digests` identify every fitted image. `sample` holds a bounded number, junk included.

    `sample` and the separate `calibration` images keep every output, so that `update` can refit.
    `sources` numbers the batch that each row of `sample` came in, from 0.
    """

    digests: Tensor = field(default_factory=lambda: torch.empty(0, 32, dtype=torch.uint8))
    sample: Embeddings = field(default_factory=_no_images)
    calibration: Embeddings = field(default_factory=_no_images)
    sources: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))

    def identities(self) -> set[str]:
        return {row.tobytes().hex() for row in self.digests.numpy()}

    def latest_picks(self) -> tuple[int, int]:
        """How many of the latest source's images a strategy chose, and how many are random."""
        if not len(self.sources) or self.sources.min() == self.sources.max():
            return 0, 0
        is_random = randomly_sampled(self.sample.picked)[self.sources == self.sources.max()]
        return int((~is_random).sum()), int(is_random.sum())

    def joined_by(self, new: Embeddings, inputs: list[str], *, same_source: bool) -> Refit:
        """The images to fit on and to calibrate on, once `new` is added.

        They start a source, or with `same_source`, join the latest.
        """
        self._check_can_add(new, inputs)
        before = self.sample.identities()
        # A row with no label must not replace one that the probe has learned.
        new = new[sorted({*_rows_without(new, set(before)), *_labelled_rows(new)})]
        added = new.identities()
        source = int(self.sources.max()) + (0 if same_source else 1)
        # A table of labels grows, so it repeats earlier rounds' images. They keep their source.
        source_of = dict(zip(before, self.sources.tolist(), strict=True))
        kept = _rows_without(self.sample, set(added))
        sources = [source_of.get(key, source) for key in (*(before[row] for row in kept), *added)]
        withheld = self.calibration[_rows_without(self.calibration, set(added))]
        diagnostics: list[Diagnostic] = []
        if len(self.sample) < len(self.digests):
            diagnostics.append(RefittedOnSample(len(self.sample), len(self.digests)))
        images = replace(Embeddings.concatenate([self.sample[kept], new]), backbone=new.backbone)
        return Refit(images, torch.tensor(sources), withheld or None, diagnostics)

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
                len(_classes_of(new)) != 1,
                "The probe has no classes, and one alone would become every image's label. Give "
                "two or more, or images that are unlabelled or labelled _junk.",
            )
        elif set(new.labels) != {JUNK}:
            require(
                _classes_of(new),
                "The probe has classes, and the new images have no labels. Put them in class "
                "folders.",
            )


def rows_to_keep(images: Embeddings) -> int:
    """How many rows of this width a probe keeps."""
    width = sum(value[0].numel() for value in images.pooled().outputs.values())
    return min(MAX_BANK_ROWS, max(_MAX_VALUES_KEPT // width, 1))


def digests_of(identities: list[str]) -> Tensor:
    """SHA-256 hashes in hex as uint8 [N, 32]."""
    content = bytes.fromhex("".join(identities))
    return torch.from_numpy(np.frombuffer(content, np.uint8).reshape(-1, 32).copy())


def _rows_without(images: Embeddings, identities: set[str]) -> list[int]:
    return [row for row, key in enumerate(images.identities()) if key not in identities]


def _labelled_rows(images: Embeddings) -> list[int]:
    return [row for row, label in enumerate(images.labels) if label]


def _classes_of(images: Embeddings) -> set[str]:
    return {label for label in images.labels if label and label != JUNK}
