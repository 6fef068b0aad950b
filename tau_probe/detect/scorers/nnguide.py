"""`nnguide`."""

from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require
from tau_probe.core.neighbours import top_products
from tau_probe.detect.batches import Batch, FittingSet
from .base import MAX_BANK_ROWS, Scorer


class NNGuide(Scorer):
    """`nnguide`: -E(h) times the mean of the k largest E(h_i) cos(h, h_i) over known images i.

    E is the logsumexp of the classifier's logits. See ["Nearest Neighbor Guidance for
    Out-of-Distribution Detection"](https://arxiv.org/abs/2309.14888).

    Args:
        k: How many neighbours.

    Examples:
        >>> detector = Detector(scorers.NNGuide(k=5)).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    min_classes = 2

    bank: Tensor

    def __init__(self, k: int = 10) -> None:
        super().__init__("bank")
        require(k >= 1, "nnguide needs a k of at least 1.")
        self.k = k

    def fit(self, known: FittingSet) -> None:
        assert known.head
        features = known.features[known.sample(MAX_BANK_ROWS)]
        self.bank = F.normalize(features) * F.linear(features, *known.head).logsumexp(1)[:, None]

    def forward(self, batch: Batch) -> Tensor:
        guidance = top_products(batch.unit, self.bank, self.k).mean(1)
        return -guidance * batch.class_logits.logsumexp(1)
