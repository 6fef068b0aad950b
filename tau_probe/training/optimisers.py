"""Optimisers and learning-rate schedules."""

import math

import torch
from torch import Tensor

from .recipe import Recipe

_TRUST = 0.001  # the trust coefficient of LARS
_STEP_AT = 0.8  # of the steps: the `step` schedule then divides the rate by ten


def base_rate(recipe: Recipe) -> float:
    """The default is lower for a pretrained backbone, whose weights should move little."""
    if recipe.learning_rate:
        return recipe.learning_rate
    return 0.002 if recipe.backbone and not recipe.frozen else 0.05


def make_optimiser(parameters: list[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    rate, decay = base_rate(recipe), recipe.weight_decay
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay, foreach=True)
    adam = torch.optim.Adam(parameters, rate, fused=True)
    adam.register_step_pre_hook(lambda *_: _lars(parameters, decay))
    return adam


@torch.no_grad()
def _lars(parameters: list[Tensor], decay: float) -> None:
    """g becomes (g + decay w) * trust |w| / (|g| + decay |w|), unless w or g is zero.

    "Large Batch Training of Convolutional Networks" (https://arxiv.org/abs/1708.03888). Adam then
    takes that gradient, and the ratio is not clipped, as in the code of TaU's authors.
    """
    for weight in parameters:
        if (gradient := weight.grad) is not None:
            weight_norm, gradient_norm = weight.norm(), gradient.norm()
            ratio = _TRUST * weight_norm / (gradient_norm + decay * weight_norm + 1e-8)
            scaled = (gradient + decay * weight) * ratio
            gradient.copy_(torch.where(weight_norm * gradient_norm > 0, scaled, gradient))


def rate_at(step: int, steps: int, recipe: Recipe) -> float:
    """The learning rate: a linear warm-up, and then the recipe's schedule."""
    warming = math.ceil(recipe.warmup * steps)
    if step < warming:
        return base_rate(recipe) * (step + 1) / warming
    if recipe.schedule == "step":
        return base_rate(recipe) * (0.1 if step >= _STEP_AT * steps else 1)
    return base_rate(recipe) * (1 + math.cos(math.pi * (step - warming) / (steps - warming))) / 2
