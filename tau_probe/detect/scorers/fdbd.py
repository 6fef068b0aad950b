"""`fdbd`."""

import torch
from torch import Tensor

from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer


class FDBD(Scorer):
    """`fdbd`: minus the mean distance from h to its class's boundaries, over |h - mean h|.

    The boundary between the predicted class p and a class c is (l_p - l_c) / |w_p - w_c| away, for
    logits l and classifier weights w. See ["Fast Decision Boundary based Out-of-Distribution
    Detector"](https://arxiv.org/abs/2312.11536).

    Examples:
        >>> detector = Detector(scorers.FDBD()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    min_classes = 2

    centre: Tensor
    separations: Tensor  # |w_p - w_c| for each pair of classes

    def __init__(self) -> None:
        super().__init__("centre", "separations")

    def fit(self, known: FittingSet) -> None:
        assert known.head
        weight = known.head[0].double()
        self.centre = known.features.mean(0)
        self.separations = torch.cdist(weight, weight).float().fill_diagonal_(1).clamp(min=1e-12)

    def forward(self, batch: Batch) -> Tensor:
        margins = batch.class_logits.amax(1, keepdim=True) - batch.class_logits
        to_boundaries = margins / self.separations[batch.predicted]
        mean_distance = to_boundaries.sum(1) / (len(self.separations) - 1)
        to_centre = (batch.features - self.centre).square().sum(1).sqrt()
        return -mean_distance / to_centre.clamp(min=1e-8)
