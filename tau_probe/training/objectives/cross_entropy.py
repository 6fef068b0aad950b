"""Plain supervised training, with the loss prediction head of Learning Loss if there is one."""

from torch import Tensor
from torch.nn import functional as F

from tau_probe.backbones.adapters.trained import EncoderNetwork
from tau_probe.core import losses
from tau_probe.training.recipe import Recipe
from .base import Objective

_DETACH_AFTER = 0.6  # of the epochs; from then on the head's loss does not train the trunk


class CrossEntropy(Objective):
    views = 1
    augment = "crop"
    scorer = "entropy"
    supervised = True
    projects = False

    def __init__(self, encoder: EncoderNetwork, recipe: Recipe, classes: list[str]) -> None:
        super().__init__(encoder, recipe, classes)
        encoder.classify_into(classes)
        self._detached = False

    def start_epoch(self, epoch: int) -> None:
        self._detached = epoch >= _DETACH_AFTER * self.recipe.epochs

    def forward(self, views: Tensor, targets: Tensor) -> Tensor:
        pooled = self.encoder.pooled(views)
        assert self.encoder.classifier is not None
        logits = self.encoder.classifier(pooled[-1]).float()
        each = F.cross_entropy(logits, targets, reduction="none")
        if self.encoder.loss_head is None:
            return each.mean()
        predicted = self.encoder.loss_head([p.detach() if self._detached else p for p in pooled])
        return each.mean() + losses.loss_ranking(predicted[:, 0], each.detach())
