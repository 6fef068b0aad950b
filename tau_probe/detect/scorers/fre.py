"""Equation 3 of "Improving Robustness and Efficiency in Active Learning with Contrastive Loss".

The feature reconstruction error: the length of what the predicted class's PCA leaves over.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Outputs

from .base import MAX_BANK_ROWS, Known, Scorer, predicted_class

_VARIANCE_KEPT = 0.995


class ReconstructionError(Scorer):
    means: Tensor
    axes: Tensor  # every class's principal axes, stacked
    owners: Tensor

    def __init__(self) -> None:
        super().__init__("means", "axes", "owners")

    def prepare(self, features: Tensor) -> Tensor:
        return features

    def fit(self, known: Known) -> None:
        classes = max(known.classes, 1)
        means, axes = [], []
        for label in range(classes):
            rows = (known.targets == label).nonzero()[:, 0]
            rows = rows[torch.randperm(len(rows), generator=known.generator())[:MAX_BANK_ROWS]]
            members = self.prepare(known.outputs["features"][rows]).double()
            means.append(members.mean(0))
            _, singular, principal = torch.linalg.svd(members - means[-1], full_matrices=False)
            variance = singular.square()
            rank = int((variance.cumsum(0) - variance < _VARIANCE_KEPT * variance.sum()).sum())
            axes.append(principal[: min(rank, max(1, MAX_BANK_ROWS // classes))])
        self.means, self.axes = torch.stack(means).float(), torch.cat(axes).float()
        self.owners = torch.repeat_interleave(torch.tensor([len(each) for each in axes]))

    def measure(self, outputs: Outputs) -> Tensor:
        predicted = predicted_class(outputs)
        centred = self.prepare(outputs["features"]) - self.means[predicted]
        coordinates = (centred @ self.axes.T) * (predicted[:, None] == self.owners)
        return (centred - coordinates @ self.axes).square().sum(1).sqrt()


class UnitReconstructionError(ReconstructionError):
    def prepare(self, features: Tensor) -> Tensor:
        return F.normalize(features)
