"""Learning a temperature head by the contrastive loss, on frozen features."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core import losses

# The least temperature. It is high, so that the loss follows every view's margin and not only its
# hardest negatives. Blurring an image moves it away from those too, which would hide the blur.
FLOOR = 1.0
_BATCH_VIEWS = 192  # a bound on time: a step compares all pairs of views
_LEARNING_RATE = 0.03  # Adam moves a weight by about this much a step, and there are few steps.
_MASKED = -1e4  # a logit that adds nothing to a logsumexp; finite, as a whole row may be masked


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

    Unconstrained, the loss lowers the temperature of any image whose cosines are small. Those are
    the unfamiliar ones, so the head comes out inverted. To prevent that, u is centred over the
    batch, or over an image's views. One view's temperature can then fall only if another's rises,
    and it rises for the views that match their positives worst.
    """
    images, views = features.shape[:2]
    unit = F.normalize(features, dim=2)
    unit = unit - unit[:, 0].mean(0)
    groups = torch.arange(images) if classes is None else classes
    groups = groups.to(inputs.device)
    inputs = inputs - inputs.mean(1 if classes is None else (0, 1), keepdim=True)
    weight = inputs.new_zeros(inputs.shape[2], requires_grad=True)
    optimiser = torch.optim.Adam([weight], _LEARNING_RATE, weight_decay=decay)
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
    """As published, positives stay out of the denominator, so the loss does not saturate."""
    same_group = groups[:, None] == groups
    positive = same_group.clone().fill_diagonal_(False)
    count = positive.sum(1)
    mean_positive = (logits * positive).sum(1) / count.clamp(min=1)
    per_anchor = logits.masked_fill(same_group, _MASKED).logsumexp(1) - mean_positive
    has_positive = count > 0
    return (per_anchor * has_positive).sum() / has_positive.sum().clamp(min=1)
