"""Learning a temperature head by the contrastive loss, on frozen features."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core import losses

# Warm, so that the loss follows every view's margin, and not its hardest negatives: blurring
# an image takes it away from those too.
FLOOR = 1.0
_BATCH_VIEWS = 192
_RATE = 0.03


def learn_weights(
    inputs: Tensor,
    features: Tensor,
    classes: Tensor | None,
    generator: torch.Generator,
    *,
    steps: int,
    decay: float,
    lowest: float = -torch.inf,
) -> Tensor:
    """The w of u = -w . input, from zero and with no weight below `lowest`.

    `inputs` [N, V, F] and `features` [N, V, D] hold V views of each image. Positives share one of
    `classes` [N], or without them, an image.

    Left free, the loss cools whatever has small cosines, strange images most of all, and the head
    comes out inverted. So u is centred, over the batch or over an image's views: one view can only
    cool if another warms, and those that match their positives worst do.
    """
    images, views = features.shape[:2]
    unit = F.normalize(features, dim=2)
    unit = unit - unit[:, 0].mean(0)
    groups = torch.arange(images) if classes is None else classes
    groups = groups.to(inputs.device)
    inputs = inputs - inputs.mean(1 if classes is None else (0, 1), keepdim=True)
    weight = inputs.new_zeros(inputs.shape[2], requires_grad=True)
    optimiser = torch.optim.Adam([weight], _RATE, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        chosen = torch.randperm(images, generator=generator)[: _BATCH_VIEWS // views]
        similarity = losses.cosines(unit[chosen].flatten(0, 1))
        scale = losses.tau_scale(-inputs[chosen].flatten(0, 1) @ weight, FLOOR)
        optimiser.zero_grad()
        _loss(similarity * scale[:, None], groups[chosen].repeat_interleave(views)).backward()
        optimiser.step()
        schedule.step()
        weight.data.clamp_(min=lowest)
    return weight.detach()


def _loss(logits: Tensor, groups: Tensor) -> Tensor:
    """As published, positives stay out of the denominator, so a wide margin never stops paying."""
    alike = groups[:, None] == groups
    positive = alike.clone().fill_diagonal_(False)
    count = positive.sum(1)
    each = logits.masked_fill(alike, -1e4).logsumexp(1) - (logits * positive).sum(1) / count.clamp(
        1
    )
    return (each * (count > 0)).sum() / (count > 0).sum().clamp(1)
