"""`vim`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require
from tau_probe.core.linear_algebra import principal_axes
from tau_probe.detect.batches import Batch, FittingSet
from .base import MAX_BANK_ROWS, Scorer
from .residual import default_rank


class ViM(Scorer):
    """`vim`: a |r| - logsumexp(logits), where r is the PCA residual of h - o.

    The origin o is -pinv(W) b for the classifier W h + b. The factor a makes the known images'
    mean |r| equal their mean largest logit. See ["ViM: Out-Of-Distribution with Virtual-logit
    Matching"](https://arxiv.org/abs/2203.10807).

    Args:
        axes: How many principal axes. The default is a quarter of the images or of the width,
            whichever is less, and at most 64. More than half of either is cut to that half.

    Examples:
        >>> detector = Detector(scorers.ViM(axes=4)).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    min_classes = 2

    origin: Tensor
    principal: Tensor
    factor: Tensor

    def __init__(self, axes: int | None = None) -> None:
        super().__init__("origin", "principal", "factor")
        require(axes is None or axes >= 1, "vim needs at least 1 axis.")
        self.axes = axes

    def prepared(self, known: FittingSet) -> "ViM":
        most = max(1, min(known.features.shape) // 2)
        return ViM(min(self.axes or default_rank(known.features), most))

    def fit(self, known: FittingSet) -> None:
        assert known.head
        assert self.axes
        features = known.features[known.sample(MAX_BANK_ROWS)]
        weight, bias = known.head
        # A softmax's rows sum to zero but for rounding, which the inverse must not magnify.
        self.origin = -torch.linalg.pinv(weight, rtol=1e-4) @ bias
        self.principal = principal_axes((features - self.origin).double()).leading(self.axes)
        largest = F.linear(features, weight, bias).amax(1).mean()
        self.factor = largest / self._residual(features).mean().clamp(min=1e-6)

    def forward(self, batch: Batch) -> Tensor:
        return self.factor * self._residual(batch.features) - batch.class_logits.logsumexp(1)

    def _residual(self, features: Tensor) -> Tensor:
        moved = features - self.origin
        return (moved - moved @ self.principal @ self.principal.T).square().sum(1).sqrt()
