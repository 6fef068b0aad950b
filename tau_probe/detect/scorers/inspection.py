"""`inspect`: small defects, and parts that are missing, swapped or misplaced."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.patches import PATCHES
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.patches.maps import top_patch_mean
from tau_probe.detect.patches.models import CellGaussian, WholeImages
from .base import MIN_HELD_OUT, Scorer
from .patch import Patch

_MAX_WHOLE_IMAGES = 1000  # a bound on the probe's size
# The least standard deviation of a log score. With identical known images, it would otherwise be
# zero, and any change would score enormously.
_LEAST_SPREAD = 0.01


class Inspection(Patch):
    """`inspect`: a soft maximum of three component scores, in the units of the first.

    They are the `patch` score; the same for 16 x 16 cells, each against what is usually in its
    place; and the whitened distance to the nearest known image. Their logarithms are standardised
    out of fold to z_i, and joined as log sum exp(z_i). With fewer than four images to hold out,
    they cannot be put on one scale, and the patches alone count.

    Args:
        bank: The most known patches to keep.
        layers: Set by fitting: whether the backbone has pooled inner layers.

    Examples:
        >>> Probe.fit("train/", backbone=model, scorer=scorers.Inspection(bank=256)).scorers
        ['inspect']
    """

    wants: ClassVar[tuple[str, ...]] = (PATCHES, "layers")
    tunes = True

    offsets: Tensor
    spreads: Tensor

    def __init__(self, bank: int = 2048, layers: bool = True) -> None:
        super().__init__(bank)
        self.layers = layers
        self.layout = CellGaussian()
        self.whole = WholeImages()
        self.register_buffer("offsets", torch.empty(0))
        self.register_buffer("spreads", torch.empty(0))

    @property
    def inputs(self) -> set[str]:
        return {"features", PATCHES} | ({"layers"} if self.layers else set())

    def prepared(self, known: FittingSet) -> Scorer:
        self.layers = self.layers and "layers" in known
        return super().prepared(known)

    def fit(self, known: FittingSet) -> None:
        super().fit(known)
        self.layout.fit(known)
        self.whole.fit(self._pooled(known.take(known.sample(_MAX_WHOLE_IMAGES))))

    def examine(self, batch: Batch) -> tuple[Tensor, Tensor]:
        patch_map = self.known(batch[PATCHES])
        cell_map = self.layout(batch[PATCHES])
        whole = self.whole(self._pooled(batch))
        measures = torch.stack(
            [top_patch_mean(patch_map), top_patch_mean(cell_map), whole], 1
        ).log()
        if not len(self.offsets):
            return measures, patch_map
        # Blend the two maps, in the patches' units, by the patches' share of the score.
        patch_share = self._standardised(measures).softmax(1)[:, 0, None, None]
        cell_map = F.interpolate(cell_map[:, None], patch_map.shape[1:], mode="bilinear")[:, 0]
        cell_map = cell_map * (self.offsets[0] - self.offsets[1]).exp()
        return measures, patch_share * patch_map + (1 - patch_share) * cell_map

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        if len(measures) >= MIN_HELD_OUT:
            self.offsets, self.spreads = measures.mean(0), measures.std(0).clamp(min=_LEAST_SPREAD)

    def combine(self, measures: Tensor) -> Tensor:
        if not len(self.offsets):
            return measures[:, 0].exp()
        log_ratio = self._standardised(measures).logsumexp(1) * self.spreads[0]
        # Undo the logarithm, but continue linearly above zero so that the score cannot overflow.
        ratio = log_ratio.clamp(max=0).exp() + log_ratio.clamp(min=0)
        return self.offsets[0].exp() * ratio

    def _standardised(self, measures: Tensor) -> Tensor:
        return (measures - self.offsets) / self.spreads

    def _pooled(self, batch: Batch) -> Tensor:
        unit = F.normalize(batch.features)
        return torch.cat([unit, batch["layers"]], dim=1) if self.layers else unit
