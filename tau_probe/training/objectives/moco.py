"""MoCo-v2, with a fixed temperature or with one learned for each image."""

import copy
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.backbones.adapters.trained import EncoderNetwork
from tau_probe.core import losses
from tau_probe.training.distributed import gather
from tau_probe.training.recipe import Recipe
from .base import Objective

_KEY_GROUPS = 2  # the fewest that give keys other BatchNorm statistics than their queries


class MoCo(Objective):
    """The queue and the momentum encoder are module state, so a checkpoint holds them."""

    queue: Tensor

    def __init__(self, encoder: EncoderNetwork, recipe: Recipe, classes: list[str]) -> None:
        super().__init__(encoder, recipe, classes)
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(recipe.queue, recipe.projection)))

    def forward(self, views: Tensor, targets: Tensor) -> Tensor:
        first, second = views.chunk(2)
        keys = self._keys(second)
        queries, certainty = self.encoder.project(self.encoder.pooled(first)[-1])
        scale = self.scale(certainty)
        with torch.autocast(views.device.type, enabled=False):
            loss = losses.moco(queries, keys, self.queue.clone(), scale) + self.anchoring(scale)
        # In place, as a CUDA graph needs its state at one address.
        self.queue.copy_(torch.cat([gather(keys), self.queue])[: len(self.queue)])
        return loss

    @torch.no_grad()
    def _keys(self, views: Tensor) -> Tensor:
        pairs = zip(self.key_encoder.parameters(), self.encoder.parameters(), strict=True)
        for slow, fast in pairs:
            slow.lerp_(fast, 1 - self.recipe.key_momentum)
        # Keys that shared their queries' BatchNorm statistics would give the positives away.
        order = torch.randperm(len(views), device=views.device)
        groups = order.tensor_split(_KEY_GROUPS if len(views) >= 2 * _KEY_GROUPS else 1)
        encoder = self.key_encoder
        keys = [encoder.project(encoder.pooled(views[rows])[-1])[0] for rows in groups]
        return F.normalize(torch.cat(keys)[order.argsort()])

    def collapsed_loss(self, batch: int) -> float:
        return math.log(len(self.queue) + 1)


class TauMoCo(MoCo):
    scorer = "tau"
    learns_temperature = True
