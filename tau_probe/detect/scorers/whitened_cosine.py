"""`whitened-cosine`."""

from torch import Tensor

from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer
from .whitening import Whitening


class WhitenedCosine(Scorer):
    """`whitened-cosine`: -max cos(W(z - c), W(m - c)) over the class means m of z = h / |h|.

    c is the mean of every z, and W whitens by the shrunk within-class covariance.

    Args:
        shrinkage: The weight of the identity in the covariance. None is D / (D + images).

    Examples:
        >>> detector = Detector(scorers.WhitenedCosine()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    min_classes = 2  # The mean of a single class is the centre, which has no direction.

    def __init__(self, shrinkage: float | None = 0.3) -> None:
        super().__init__()
        self.shrinkage, self.whitening = shrinkage, Whitening()

    def fit(self, known: FittingSet) -> None:
        self.whitening.fit(known.features, known.targets, self.shrinkage)

    def forward(self, batch: Batch) -> Tensor:
        lengths, products = self.whitening(batch.features)
        return -(products / (lengths * self.whitening.mean_lengths).sqrt().clamp(min=1e-12)).amax(1)
