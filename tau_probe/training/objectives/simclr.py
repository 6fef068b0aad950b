"""SimCLR, with a fixed temperature or with one learned for each image."""

import math

from torch import Tensor

from tau_probe.core import losses
from .base import Objective


class SimCLR(Objective):
    def forward(self, views: Tensor, targets: Tensor) -> Tensor:
        similarity, scale = self.similarity_and_scale(views)
        loss = losses.simclr(similarity, scale, keep_positive=not self.learns_temperature)
        return loss + self.anchoring(scale)

    def collapsed_loss(self, batch: int) -> float:
        # The denominator holds every other view, less the positive when temperatures are learned.
        terms = 2 * batch - 2 if self.learns_temperature else 2 * batch - 1
        return math.log(terms)


class TauSimCLR(SimCLR):
    scorer = "tau"
    learns_temperature = True
