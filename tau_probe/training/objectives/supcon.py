"""The supervised contrastive loss, as SCAL trains with it."""

import math

from torch import Tensor

from tau_probe.core import losses
from tau_probe.training.distributed import gather
from .base import Objective


class SupCon(Objective):
    augment = "crop-grey"
    scorer = "featuresim"
    supervised = True

    def forward(self, views: Tensor, targets: Tensor) -> Tensor:
        similarity, scale = self.similarity_and_scale(views)
        return losses.supcon(similarity, gather(targets).repeat(2), scale)

    def collapsed_loss(self, batch: int) -> float:
        return math.log(2 * batch - 1)
