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
        self.axes = principal_axes(unit - self.centre, usual_axes(unit))

    def forward(self, batch: Batch) -> Tensor:
        centred = batch.unit - self.centre
        return (centred.square().sum(1) - (centred @ self.axes).square().sum(1)).clamp(min=0).sqrt()


def usual_axes(rows: Tensor) -> int:
    return max(1, min(_AXES, min(rows.shape) // _IMAGES_AN_AXIS))


def principal_axes(rows: Tensor, count: int) -> Tensor:
    """[D, count]: the main axes of the rows about the origin."""
    rows = rows.double()
    if len(rows) < rows.shape[1]:  # The smaller of the two Gram matrices is quicker.
        axes = F.normalize(rows.T @ torch.linalg.eigh(rows @ rows.T)[1][:, -count:], dim=0)
    else:
        axes = torch.linalg.eigh(rows.T @ rows)[1][:, -count:]
    return axes.float().contiguous()
