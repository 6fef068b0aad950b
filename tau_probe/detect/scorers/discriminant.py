"""Linear discriminant analysis in closed form, which `auto` and the classifier are built on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tau_probe.detect.batches import FittingSet

MAX_SCATTER_ROWS = 4096  # a bound on the time to fit
_MAX_RANK = 512  # a bound on the probe's size, and on the time to score


class Discriminant(NamedTuple):
    """With the within-class scatter W and the penalty g, g (W + g)^-1 is kept as I - R'R."""

    centre: Tensor  # the mean of the class means
    means: Tensor  # less that centre
    reduction: Tensor  # R, which has a bounded number of rows
    directions: Tensor  # g (W + g)^-1 times each class mean
    penalty_an_image: float  # g, over the number of images in W

    @property
    def mean_lengths(self) -> Tensor:
        """Each class mean's squared length, after whitening."""
        return (self.directions * self.means).sum(1).clamp(min=0)


def fit_discriminant(
    known: FittingSet, vectors: Callable[[Tensor], Tensor], rows: Tensor, penalty: float
) -> Discriminant:
    """The means are of every image, and the scatter is of `rows`.

    `vectors` gives the inputs of some rows, which should have a mean square length near 1.
    """
    sample = vectors(rows)
    counts, targets = known.targets.bincount().to(known.device), known.targets.to(known.device)
    sums = sample.new_zeros(len(counts), sample.shape[1])
    for part in torch.arange(len(known)).split(MAX_SCATTER_ROWS):
        sums.index_add_(0, targets[part], sample if len(rows) == len(known) else vectors(part))
    means = sums / counts[:, None]
    residuals = _sketch(sample - means[targets[rows]], known)
    centre = means.mean(0)
    means = means - centre
    # Each row of the sketch stands for several images, so the penalty grows to match.
    penalty = penalty * len(rows) / len(residuals)
    gram = (residuals @ residuals.T).double()
    gram.diagonal().add_(penalty)
    root = torch.linalg.cholesky(gram).float()
    reduction = torch.linalg.solve_triangular(root, residuals, upper=False).contiguous()
    directions = means - means @ reduction.T @ reduction
    return Discriminant(centre, means, reduction, directions, penalty / len(rows))


def _sketch(residuals: Tensor, known: FittingSet) -> Tensor:
    """Fewer rows with nearly the same scatter, by a randomised range finder."""
    rank = min(_MAX_RANK, residuals.shape[1])
    if len(residuals) <= rank:
        return residuals
    mixed = torch.randn(rank, len(residuals), generator=known.generator()).to(residuals) @ residuals
    return torch.linalg.qr(residuals @ mixed.T).Q.T @ residuals
