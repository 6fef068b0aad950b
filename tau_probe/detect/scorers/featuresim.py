"""Equation 2 of "Improving Robustness and Efficiency in Active Learning with Contrastive Loss".

The negative of the largest z_known . h over the known images of the predicted class. The query h
is not normalised, so this is not a cosine.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Outputs

from .base import MAX_BANK_ROWS, Known, Scorer, predicted_class


class FeatureSimilarity(Scorer):
    bank: Tensor
    owners: Tensor

    def __init__(self) -> None:
        super().__init__("bank", "owners")

    def fit(self, known: Known) -> None:
        rows = known.sample(max(MAX_BANK_ROWS, known.classes))
        self.bank, self.owners = F.normalize(known.outputs["features"][rows]), known.targets[rows]

    def measure(self, outputs: Outputs) -> Tensor:
        elsewhere = predicted_class(outputs)[:, None] != self.owners
        return -(outputs["features"] @ self.bank.T).masked_fill(elsewhere, -torch.inf).amax(1)
