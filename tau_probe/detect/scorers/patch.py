"""Scorers that judge each patch, and so can say where an image is unfamiliar."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tau_probe.core.errors import require
from tau_probe.core.patches import PATCHES, Patches
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.patches.maps import top_patch_mean, with_peaks
from tau_probe.detect.patches.models import PatchBank, PatchSubspace
from tau_probe.detect.patches.samples import patches_in
from .base import Scorer

VARIANCE = 0.95  # the share of it that the principal axes keep, by default
_LARGEST_BANK = 65_536  # just above the number of patches that a fit samples to choose from


class MapScorer(Scorer):
    """A scorer with a map. It writes `examine`, which sees images of one shape at a time."""

    wants: ClassVar[tuple[str, ...]] = (PATCHES,)
    locates = True

    def prepared(self, known: FittingSet) -> Scorer:
        patches_in(known)  # Fail early if there are none.
        return self

    def examine(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What `measure` gives, and positive distances [N, h, w], from patches [N, h, w, C]."""
        raise NotImplementedError

    def measure(self, batch: Batch) -> Tensor:
        return torch.cat([self.examine(part)[0] for part in _by_shape(batch)])

    def locate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        scores, maps = [], []
        for part in _by_shape(batch):
            measures, distances = self.examine(part)
            scores.append(self.combine(measures))
            maps.append(with_peaks(distances, scores[-1]))
        patches: Any = batch[PATCHES]
        if not isinstance(patches, Patches):
            return scores[0], maps[0]
        grids = [each[0, :, :, None].detach().cpu() for each in maps]
        return torch.cat(scores), replace(patches, grids=grids, width=1).as_output()


def _by_shape(batch: Batch) -> Iterator[Batch]:
    """Batches of one grid shape each: a tensor whole, or `Patches` one image at a time."""
    patches: Any = batch[PATCHES]
    if not isinstance(patches, Patches):
        grids = patches if patches.ndim == 4 else patches[:, None, None]
        yield Batch({**batch.outputs, PATCHES: grids})
        return
    for row in range(len(patches)):
        outputs = {name: v[row : row + 1] for name, v in batch.outputs.items() if name != PATCHES}
        yield Batch(outputs | {PATCHES: patches.grid(row)[None]})


class Patch(MapScorer):
    """`patch`: how far an image's five most unusual patches are from a bank of known ones.

    A patch x is centred, made unit length and whitened to z. Its distance is
    sqrt(|z|^2 - max_b (z . b)^2), over the unit vectors b of the bank with z . b > 0. The bank is
    chosen farthest first, as in "Towards Total Recall in Industrial Anomaly Detection"
    (https://arxiv.org/abs/2106.08265).

    Args:
        bank: The most known patches to keep. It sets the cost of scoring.

    Examples:
        >>> Probe.fit("train/", backbone=model, scorer=scorers.Patch(bank=256)).scorers
        ['patch']
    """

    def __init__(self, bank: int = 2048) -> None:
        super().__init__()
        require(1 <= bank <= _LARGEST_BANK, f"The bank must hold 1 to {_LARGEST_BANK:,} patches.")
        self.bank, self.known = bank, PatchBank()

    def fit(self, known: FittingSet) -> None:
        self.known.fit(known, self.bank)

    def examine(self, batch: Batch) -> tuple[Tensor, Tensor]:
        distances = self.known(batch[PATCHES])
        return top_patch_mean(distances), distances


class PatchFRE(MapScorer):
    """`patch-fre`: the mean PCA residual of an image's five most unusual patches.

    With z a centred patch at unit length, m the known ones' mean and V their principal axes, the
    residual is |(z - m) - V V'(z - m)|. It follows "FRE: A Fast Method For Anomaly Detection And
    Segmentation" (https://arxiv.org/abs/2211.12650).

    Args:
        variance: The share of the known patches' variance that the axes keep.

    Examples:
        >>> Probe.fit("train/", backbone=model, scorer=scorers.PatchFRE(0.9)).scorers
        ['patch-fre']
    """

    def __init__(self, variance: float = VARIANCE) -> None:
        super().__init__()
        require(0 < variance < 1, "The variance to keep must be between 0 and 1.")
        self.variance, self.known = variance, PatchSubspace()

    def fit(self, known: FittingSet) -> None:
        self.known.fit(known, self.variance)

    def examine(self, batch: Batch) -> tuple[Tensor, Tensor]:
        distances = self.known(batch[PATCHES])
        return top_patch_mean(distances), distances
