"""What an objective is: a module that holds the encoder and returns a batch's loss."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from tau_probe.backbones.adapters.trained import EncoderNetwork
from tau_probe.core import losses
from tau_probe.training.distributed import gather
from tau_probe.training.recipe import Recipe


class Objective(nn.Module):
    """`forward` takes [views * B, 3, H, W], one view of every image after another, and targets.

    Attributes:
        views: How many augmented views of each image it needs.
        augment: The default augmentation.
        scorer: The default scorer of the probe that results.
        supervised: Whether it needs labels.
        projects: Whether the encoder needs a projection head.
        learns_temperature: Whether the encoder predicts a temperature for each image.
    """

    views: ClassVar[int] = 2
    augment: ClassVar[str] = "simclr"
    scorer: ClassVar[str] = "knn"
    supervised: ClassVar[bool] = False
    projects: ClassVar[bool] = True
    learns_temperature: ClassVar[bool] = False

    def __init__(self, encoder: EncoderNetwork, recipe: Recipe, classes: list[str]) -> None:
        super().__init__()
        self.encoder, self.recipe = encoder, recipe
        self.last_scale: Tensor | None = None  # the inverse temperatures, if they are learned

    def collapsed_loss(self, batch: int) -> float | None:
        """The loss when every image has the same embedding."""
        return None

    def start_epoch(self, epoch: int) -> None:
        pass

    def scale(self, certainty: Tensor | None) -> losses.Scale:
        """The inverse temperature: the recipe's, or each image's own."""
        if certainty is None:
            return 1 / self.recipe.temperature
        scale = losses.tau_scale(certainty, self.recipe.min_temperature)
        self.last_scale = scale.detach()
        return scale

    def anchoring(self, scale: losses.Scale) -> Tensor | float:
        """A penalty that holds the batch's mean inverse temperature near the recipe's.

        Without it, every temperature falls to the floor. The sigmoid is flat there, so the head
        stops learning which views are hard.
        """
        if not (self.recipe.anchor and isinstance(scale, Tensor)):
            return 0.0
        return self.recipe.anchor * (scale.mean() * self.recipe.temperature - 1).square()

    def similarity_and_scale(self, views: Tensor) -> tuple[Tensor, losses.Scale]:
        """Cosines between all views in all processes, in float32, and each anchor's scale."""
        embedded, certainty = self.encoder.project(self.encoder.pooled(views)[-1])
        scale = self.scale(None if certainty is None else _gather_views(certainty))
        with torch.autocast(views.device.type, enabled=False):
            return losses.cosines(_gather_views(embedded)), scale


def _gather_views(values: Tensor) -> Tensor:
    return torch.cat([gather(view) for view in values.chunk(2)])
