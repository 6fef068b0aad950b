"""The mean Euclidean distance from z to its k nearest known images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Outputs

from .base import MAX_BANK_ROWS, Known, Scorer


class NearestNeighbours(Scorer):
    bank: Tensor
    centre: Tensor

    def __init__(self, k: int = 10, centred: bool = False) -> None:
        super().__init__("bank", "centre")
        self.settings = {"k": k, "centred": centred}

    def fit(self, known: Known) -> None:
        unit = F.normalize(known.outputs["features"][known.sample(MAX_BANK_ROWS)])
        self.centre = unit.mean(0) if self.settings["centred"] else torch.zeros(unit.shape[1])
        self.bank = F.normalize(unit - self.centre)

    def measure(self, outputs: Outputs) -> Tensor:
        similarity = F.normalize(F.normalize(outputs["features"]) - self.centre) @ self.bank.T
        nearest = similarity.topk(min(self.settings["k"], len(self.bank)), dim=1).values
        return (2 - 2 * nearest).clamp(min=0).sqrt().mean(1)
