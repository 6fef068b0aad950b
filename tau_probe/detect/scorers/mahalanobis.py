"""The Mahalanobis distance from z to the nearest class mean, with one shrunk covariance."""

import torch
from torch import Tensor

from tau_probe.core.embeddings import Outputs

from .base import Known, Scorer
from .whitening import Whitening


class Mahalanobis(Scorer):
    def __init__(self) -> None:
        super().__init__()
        self.whitening = Whitening()

    def fit(self, known: Known) -> None:
        self.whitening.fit(known.outputs["features"], known.targets, shrinkage=None)

    def measure(self, outputs: Outputs) -> Tensor:
        lengths, products = self.whitening(outputs["features"])
        return (lengths - 2 * products + self.whitening.mean_lengths).amin(1).clamp(min=0).sqrt()


class StageDistance(Scorer):
    """The log distance from all known images in an earlier stage, which sees texture and style."""

    def __init__(self) -> None:
        super().__init__()
        self.whitening = Whitening()

    @property
    def inputs(self) -> set[str]:
        return {"stages"}

    def fit(self, known: Known) -> None:
        self.whitening.fit(known.outputs["stages"], torch.zeros_like(known.targets), shrinkage=0.1)

    def measure(self, outputs: Outputs) -> Tensor:
        return self.whitening(outputs["stages"])[0][:, 0].clamp(min=1e-6).log() / 2
