"""`fre` and `fre-z`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require
from tau_probe.core.linear_algebra import principal_axes
from tau_probe.detect.batches import Batch, FittingSet
from .base import MAX_BANK_ROWS, Scorer


class ReconstructionError(Scorer):
    """`fre`: |h - m - U U'(h - m)|, with the mean m and principal axes U of the predicted class.

    See ["Improving Robustness and Efficiency in Active Learning with Contrastive
    Loss"](https://arxiv.org/abs/2109.06873), equation 3.

    Args:
        variance: The share of each class's variance that its axes keep.
        max_rank: The most axes that a class keeps. The default, 20,000 over the number of
            classes, bounds the probe's size.

    Examples:
        >>> detector = Detector(scorers.ReconstructionError(variance=0.9)).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    means: Tensor
    axes: Tensor  # every class's principal axes, stacked
    owners: Tensor  # the class of each axis

    def __init__(self, variance: float = 0.995, max_rank: int | None = None) -> None:
        super().__init__("means", "axes", "owners")
        require(0 < variance <= 1, "fre's variance must be above 0 and at most 1.")
        require(max_rank is None or max_rank >= 1, "fre's max_rank must be at least 1.")
        self.variance, self.max_rank = variance, max_rank

    def _space(self, features: Tensor) -> Tensor:
        return features

    def fit(self, known: FittingSet) -> None:
        classes = max(known.classes, 1)
        max_rank = self.max_rank or max(1, MAX_BANK_ROWS // classes)
        means, axes = [], []
        for label in range(classes):
            rows = (known.targets == label).nonzero()[:, 0]
            rows = rows[torch.randperm(len(rows), generator=known.generator())[:MAX_BANK_ROWS]]
            members = self._space(known.features[rows]).double()
            means.append(members.mean(0))
            pca = principal_axes(members - means[-1])
            axes.append(pca.leading(min(pca.rank_for(self.variance), max_rank)).T)
        self.means, self.axes = torch.stack(means).float(), torch.cat(axes).contiguous()
        ranks = torch.tensor([len(each) for each in axes])
        self.owners = torch.repeat_interleave(ranks).to(known.device)

    def forward(self, batch: Batch) -> Tensor:
        predicted = batch.predicted
        centred = self._space(batch.features) - self.means[predicted]
        coordinates = (centred @ self.axes.T) * (predicted[:, None] == self.owners)
        return (centred - coordinates @ self.axes).square().sum(1).sqrt()


class UnitReconstructionError(ReconstructionError):
    """`fre-z`: `fre` on z = h / |h|.

    Examples:
        >>> detector = Detector(scorers.UnitReconstructionError()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    def _space(self, features: Tensor) -> Tensor:
        return F.normalize(features)
