"""`inspect`: small defects, and parts that are missing, swapped or misplaced."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.patches import PATCHES
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.patches.maps import strongest
from tau_probe.detect.patches.models import Layout, WholeImages
from .base import Scorer
from .patch import Patch

_WHOLE_IMAGES = 1000
_MIN_HELD_OUT = 4
_LEAST_SPREAD = 0.01  # of a logarithm: identical known images must not make any change enormous


class Inspection(Patch):
    """`inspect`: the strongest of three kinds of evidence, in the units of the first.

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
        self.layers, self.layout, self.whole = layers, Layout(), WholeImages()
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
        self.whole.fit(self._pooled(known.take(known.sample(_WHOLE_IMAGES))))

    def examine(self, batch: Batch) -> tuple[Tensor, Tensor]:
        fine, coarse = self.known(batch[PATCHES]), self.layout(batch[PATCHES])
        evidence = [strongest(fine), strongest(coarse), self.whole(self._pooled(batch))]
        measures = torch.stack(evidence, dim=1).log()
        if not len(self.offsets):
            return measures, fine
        # The map leans to the cells as far as the evidence is not the patches' own.
        own = self._standardised(measures).softmax(1)[:, 0, None, None]
        coarse = F.interpolate(coarse[:, None], fine.shape[1:], mode="bilinear")[:, 0]
        coarse = coarse * (self.offsets[0] - self.offsets[1]).exp()
        return measures, own * fine + (1 - own) * coarse

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        if len(measures) >= _MIN_HELD_OUT:
            self.offsets, self.spreads = measures.mean(0), measures.std(0).clamp(min=_LEAST_SPREAD)

    def combine(self, measures: Tensor) -> Tensor:
        if not len(self.offsets):
            return measures[:, 0].exp()
        rise = self._standardised(measures).logsumexp(1) * self.spreads[0]
        return self.offsets[0].exp() * (rise.clamp(max=0).exp() + rise.clamp(min=0))

    def _standardised(self, measures: Tensor) -> Tensor:
        return (measures - self.offsets) / self.spreads

    def _pooled(self, batch: Batch) -> Tensor:
        unit = F.normalize(batch.features)
        return torch.cat([unit, batch["layers"]], dim=1) if self.layers else unit
