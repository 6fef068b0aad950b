"""`knn`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require
from tau_probe.core.neighbours import top_products
from tau_probe.detect.batches import Batch, FittingSet
from .base import MAX_BANK_ROWS, Scorer


class KNN(Scorer):
    """`knn`: the mean Euclidean distance from z = h / |h| to its k nearest known images.

    See ["Out-of-Distribution Detection with Deep Nearest
    Neighbors"](https://arxiv.org/abs/2204.06507), which takes the k-th distance alone.

    Args:
        k: How many neighbours.
        centred: Subtract the known images' mean z first, and normalise again.

    Examples:
        >>> detector = Detector(scorers.KNN(k=5)).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    bank: Tensor
    centre: Tensor

    def __init__(self, k: int = 10, centred: bool = False) -> None:
        super().__init__("bank", "centre")
        require(k >= 1, "knn needs a k of at least 1.")
        self.k, self.centred = k, centred

    def fit(self, known: FittingSet) -> None:
        unit = F.normalize(known.features[known.sample(MAX_BANK_ROWS)])
        self.centre = unit.mean(0) if self.centred else torch.zeros_like(unit[0])
        self.bank = F.normalize(unit - self.centre)

    def forward(self, batch: Batch) -> Tensor:
        unit = F.normalize(batch.unit - self.centre) if self.centred else batch.unit
        cosines = top_products(unit, self.bank, self.k)
        return (2 - 2 * cosines).clamp(min=0).sqrt().mean(1)
