"""The PCA residual of the unit features, a component of `auto`."""

from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.linear_algebra import principal_axes
from tau_probe.detect.batches import Batch, FittingSet
from .base import MAX_BANK_ROWS, Scorer

# The axes must span far less than the images or the width, or no residual is left to measure.
_MAX_AXES = 64
_IMAGES_PER_AXIS = 4


class Residual(Scorer):
    """The length of z outside the known images' principal axes, where a new class tends to lie."""

    centre: Tensor
    axes: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "axes")

    def fit(self, known: FittingSet) -> None:
        unit = F.normalize(known.features[known.sample(MAX_BANK_ROWS)])
        self.centre = unit.mean(0)
        self.axes = principal_axes((unit - self.centre).double()).leading(default_rank(unit))

    def forward(self, batch: Batch) -> Tensor:
        centred = batch.unit - self.centre
        return (centred.square().sum(1) - (centred @ self.axes).square().sum(1)).clamp(min=0).sqrt()


def default_rank(rows: Tensor) -> int:
    return max(1, min(_MAX_AXES, min(rows.shape) // _IMAGES_PER_AXIS))
