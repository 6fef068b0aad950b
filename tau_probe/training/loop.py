"""The one training loop. An objective supplies the loss."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.runtime import Runtime
from tau_probe.core import progress
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.seeding import seeded
from tau_probe.encode.augment import augment
from . import distributed
from .checkpoint import Checkpoint, History
from .image_set import Feeder, ImageSet
from .objectives.base import Objective
from .optimising import make_optimiser, rate_at
from .recipe import Recipe

CHECKPOINT_SECONDS = 20.0
_COLLAPSED_EPOCHS, _COLLAPSED_WITHIN = 5, 1e-3


def run_epochs(
    objective: Objective,
    images: ImageSet,
    targets: Tensor,
    preprocessing: Preprocessing,
    runtime: Runtime,
    seed: int,
    checkpoint: Checkpoint | None = None,
    title: str = "Training",
) -> History:
    """Each epoch's randomness follows from its number, so a resumed run continues exactly."""
    recipe, device, world = objective.recipe, runtime.torch_device(), distributed.world()
    local = min(recipe.batch_size, len(images)) // world
    require(local >= 2, "Training needs at least 2 images a batch in each process.")
    steps = len(images) // (local * world)
    model = _placed(objective, device)
    optimiser = make_optimiser([p for p in objective.parameters() if p.requires_grad], recipe)
    history = checkpoint.restore(objective, optimiser) if checkpoint else []
    feed, views = Feeder(images, device), _view_maker(objective, preprocessing, device)
    mixed = runtime.resolved_precision() == "bf16"
    saved = time.monotonic()
    with (
        progress.task(title, recipe.epochs - len(history), "epochs") as advance,
        torch.enable_grad(),
    ):
        for epoch in range(len(history), recipe.epochs):
            order = np.random.default_rng([seed, epoch]).permutation(len(images))
            batches = torch.from_numpy(order[: steps * world * local]).view(steps, world, local)
            mine, total = batches[:, distributed.rank()], torch.zeros((), device=device)
            objective.start_epoch(epoch)
            with seeded(device, seed, epoch, distributed.rank()):
                for step, (rows, pixels) in enumerate(zip(mine, feed(mine), strict=True)):
                    rate = rate_at(epoch * steps + step, recipe.epochs * steps, recipe)
                    optimiser.param_groups[0]["lr"] = rate
                    inputs = views(pixels)
                    with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                        loss = model(inputs, targets[rows].to(device))
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
                    total += loss.detach()
            history.append(
                {"loss": float(distributed.mean(total / steps)), **objective.end_epoch()}
            )
            _check_progress(history, objective.collapsed_loss(local * world), recipe)
            due = time.monotonic() - saved > CHECKPOINT_SECONDS or epoch + 1 == recipe.epochs
            if checkpoint and due and distributed.rank() == 0:
                checkpoint.save(objective, optimiser, history)
                saved = time.monotonic()
            advance(1)
    return history


def _placed(objective: Objective, device: torch.device) -> Any:
    model: Any = objective.to(device).train()
    for module in objective.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    if distributed.world() > 1:
        # A pretrained trunk keeps a classifier that no loss reaches.
        unused = bool(objective.recipe.backbone)
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
    return torch.compile(model) if objective.recipe.compile else model


def _view_maker(
    objective: Objective, preprocessing: Preprocessing, device: torch.device
) -> Callable[[Tensor], Tensor]:
    mean, std = (
        torch.tensor(values, device=device)[:, None, None]
        for values in (preprocessing.mean, preprocessing.std)
    )
    kind, flip = objective.recipe.augment or objective.augment, objective.recipe.flip

    def views(pixels: Tensor) -> Tensor:
        images = (pixels.permute(0, 3, 1, 2).contiguous() / 255).repeat(objective.views, 1, 1, 1)
        normalised = (augment(images, kind, flip) - mean) / std
        return normalised.contiguous(memory_format=torch.channels_last)

    return views


def _check_progress(history: History, collapsed: float | None, recipe: Recipe) -> None:
    advice = "Lower learning_rate, or raise warmup."
    if not math.isfinite(history[-1]["loss"]):
        raise TauProbeError(f"The loss became NaN in epoch {len(history)}. {advice}")
    recent = history[math.ceil(recipe.warmup * recipe.epochs) :][-_COLLAPSED_EPOCHS:]
    if collapsed is not None and len(recent) == _COLLAPSED_EPOCHS:
        stuck = all(abs(record["loss"] - collapsed) < _COLLAPSED_WITHIN for record in recent)
        if stuck:
            raise TauProbeError(
                f"Training has collapsed: the loss is stuck at {collapsed:.3f}, which is what "
                f"giving every image the same embedding scores. {advice}"
            )
