"""Class means and a shrunk within-class covariance of unit-length features."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require
from tau_probe.core.fitted_module import FittedModule
from tau_probe.core.linear_algebra import principal_axes_of_blocks

_CHUNK_ROWS = 8192  # a bound on memory
# The default shrinkage stays between these: never a singular covariance, and never none of it.
_LEAST_SHRINKAGE = 0.1
_MOST_SHRINKAGE = 0.95


class Whitening(FittedModule):
    """Holds P, the inverse of (1 - s) * covariance + s * mean variance * I.

    P is kept as I - R'R, up to a factor, where R has no more rows than there were images. With few
    images and wide features, that is smaller and quicker than a square matrix.
    """

    centre: Tensor
    reduction: Tensor
    gain: Tensor
    directions: Tensor
    mean_lengths: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "reduction", "gain", "directions", "mean_lengths")

    def fit(self, features: Tensor, targets: Tensor, shrinkage: float | None) -> None:
        """The default `shrinkage` is width / (width + images): more where images are few."""
        count, width = features.shape
        if shrinkage is None:
            shrinkage = min(max(width / (width + count), _LEAST_SHRINKAGE), _MOST_SHRINKAGE)
        require(0 < shrinkage <= 1, "The shrinkage must be above 0 and at most 1.")
        targets = targets.to(features.device)
        chunks = list(zip(features.split(_CHUNK_ROWS), targets.split(_CHUNK_ROWS), strict=True))
        sums = features.new_zeros(int(targets.max()) + 1, width, dtype=torch.float64)
        for part, labels in chunks:
            sums.index_add_(0, labels, F.normalize(part).double())
        means = (sums / targets.bincount()[:, None]).float()
        residuals = (F.normalize(part) - means[labels] for part, labels in chunks)
        axes, scatter = principal_axes_of_blocks(residuals, count, width)
        variances = scatter / count
        # One image a class leaves no spread to whiten by: fall back on plain distances.
        floor = torch.where(variances.sum() > 1e-10, shrinkage * variances.sum() / width, 1)
        kept = floor / ((1 - shrinkage) * variances + floor)
        self.reduction = ((1 - kept).sqrt()[:, None] * axes.T).float().contiguous()
        self.gain = (1 / floor).float()
        self.centre = (sums.sum(0) / count).float()
        centred = means - self.centre
        self.directions = self.gain * (centred - centred @ self.reduction.T @ self.reduction)
        self.mean_lengths = (self.directions * centred).sum(1).clamp(min=0)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """In whitened space: squared lengths [N, 1], and dot products with class means [N, K]."""
        centred = F.normalize(features) - self.centre
        lengths = centred.square().sum(1) - (centred @ self.reduction.T).square().sum(1)
        return (self.gain * lengths).clamp(min=0)[:, None], centred @ self.directions.T
