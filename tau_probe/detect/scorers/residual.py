"""The length of z outside the main axes of all known images. A new class tends to lie there."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.detect.batches import Batch, FittingSet
from .base import MAX_BANK_ROWS, Scorer

_AXES, _IMAGES_AN_AXIS = 64, 4


class Residual(Scorer):
    centre: Tensor
    axes: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "axes")

    def fit(self, known: FittingSet) -> None:
        unit = F.normalize(known.features[known.sample(MAX_BANK_ROWS)])
        self.centre = unit.mean(0)
        centred = (unit - self.centre).double()
        count = max(1, min(_AXES, min(centred.shape) // _IMAGES_AN_AXIS))
        if len(centred) < centred.shape[1]:  # The smaller of the two Gram matrices is quicker.
            axes = F.normalize(
                centred.T @ torch.linalg.eigh(centred @ centred.T)[1][:, -count:], dim=0
            )
        else:
            axes = torch.linalg.eigh(centred.T @ centred)[1][:, -count:]
        self.axes = axes.float().contiguous()

    def forward(self, batch: Batch) -> Tensor:
        centred = F.normalize(batch.features) - self.centre
        return (centred.square().sum(1) - (centred @ self.axes).square().sum(1)).clamp(min=0).sqrt()
