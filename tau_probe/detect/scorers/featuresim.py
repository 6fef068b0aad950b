"""`featuresim`."""

from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.neighbours import top_products
from tau_probe.detect.batches import Batch, FittingSet
from .base import MAX_BANK_ROWS, Scorer


class FeatureSimilarity(Scorer):
    """`featuresim`: -max z_i . h, over the known images i of the predicted class.

    The query h is not normalised, so this is not a cosine.
    See ["Improving Robustness and Efficiency in Active Learning with Contrastive
    Loss"](https://arxiv.org/abs/2109.06873), equation 2.

    Examples:
        >>> detector = Detector(scorers.FeatureSimilarity()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    bank: Tensor
    owners: Tensor  # the class of each row of the bank

    def __init__(self) -> None:
        super().__init__("bank", "owners")

    def fit(self, known: FittingSet) -> None:
        rows = known.sample(max(MAX_BANK_ROWS, known.classes))
        self.bank = F.normalize(known.features[rows])
        self.owners = known.targets[rows].to(known.device)

    def forward(self, batch: Batch) -> Tensor:
        other_class = batch.predicted[:, None] != self.owners
        return -top_products(batch.features, self.bank, excluded=other_class)[:, 0]
