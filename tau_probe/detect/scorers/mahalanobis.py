"""`mahalanobis`."""

from torch import Tensor

from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer
from .whitening import Whitening


class Mahalanobis(Scorer):
    """`mahalanobis`: the least sqrt((z - m)' P (z - m)) over the class means m of z = h / |h|.

    P is the inverse of one shrunk within-class covariance. See ["A Simple Unified Framework for
    Detecting Out-of-Distribution Samples and Adversarial
    Attacks"](https://arxiv.org/abs/1807.03888).

    Args:
        shrinkage: The weight of the identity in the covariance. None is D / (D + images).

    Examples:
        >>> detector = Detector(scorers.Mahalanobis(shrinkage=0.5)).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    def __init__(self, shrinkage: float | None = None) -> None:
        super().__init__()
        self.shrinkage, self.whitening = shrinkage, Whitening()

    def fit(self, known: FittingSet) -> None:
        self.whitening.fit(known.features, known.targets, self.shrinkage)

    def forward(self, batch: Batch) -> Tensor:
        lengths, products = self.whitening(batch.features)
        return (lengths - 2 * products + self.whitening.mean_lengths).amin(1).clamp(min=0).sqrt()
