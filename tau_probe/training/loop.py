"""The one training loop. An objective supplies the loss."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core import progress
from tau_probe.core.devices import using
from tau_probe.core.errors import TauProbeError, brief, require, warn
from tau_probe.core.seeds import seeded
from tau_probe.encode.augment import augment
from tau_probe.runtime.settings import Runtime
from . import distributed
from .checkpoint import Checkpoint, History
from .image_set import Feeder, ImageSet
from .objectives.base import Objective
from .optimisers import make_optimiser, rate_at
from .recipe import Recipe

CHECKPOINT_SECONDS = 20.0  # the least time between saves, so that short epochs stay quick
# Training has collapsed if the loss stays this close to its collapsed value for this many epochs.
_COLLAPSE_TOLERANCE = 1e-3
_COLLAPSE_EPOCHS = 5
_MIN_STEPS_TO_COMPILE = 2000  # A short run would not win back the time; a round number, not tuned.
_TEMPERATURE_STEPS = 200  # An epoch's last steps give its temperature quantiles; a bound on memory.


def run_epochs(
    objective: Objective,
    images: ImageSet | Tensor,
    targets: Tensor,
    preprocessing: Preprocessing,
    runtime: Runtime,
    seed: int,
    checkpoint: Checkpoint | None = None,
    title: str = "Training",
) -> History:
    """Each epoch's randomness follows from its number, so a resumed run continues exactly.

    For a head, `images` are the vectors of each image's stored views, [N, views, width].
    """
    recipe, device, world = objective.recipe, runtime.torch_device(), distributed.world()
    local_batch = min(recipe.batch_size, len(images)) // world
    require(local_batch >= 2, "Training needs at least 2 images a batch in each process.")
    steps = len(images) // (local_batch * world)
    epochs = max(recipe.epochs, math.ceil(recipe.min_steps / steps))
    objective.recipe = recipe = replace(recipe, epochs=epochs)
    if distributed.rank() == 0 and not recipe.frozen:  # Embedding has said what runs the backbone.
        progress.announce(runtime.description)
    with using(device):
        model = _prepared_model(objective, device, recipe.epochs * steps)
    optimiser = make_optimiser([p for p in objective.parameters() if p.requires_grad], recipe)
    history = checkpoint.restore(objective, optimiser) if checkpoint else []
    if isinstance(images, Tensor):
        feed, views = (
            Feeder(images.numpy(), np.arange(len(images)), device),
            _view_picker(objective),
        )
    else:
        feed = Feeder(images.store, images.rows, device)
        views = _view_maker(objective, preprocessing, device)
    targets = targets.to(device)
    uses_bf16 = runtime.resolved_precision() == "bf16"
    saved = time.monotonic()
    with (
        progress.task(title, recipe.epochs - len(history), "epochs") as advance,
        torch.enable_grad(),
        using(device),
    ):
        for epoch in range(len(history), recipe.epochs):
            order = np.random.default_rng([seed, epoch]).permutation(len(images))
            used = torch.from_numpy(order[: steps * world * local_batch])
            batches = used.view(steps, world, local_batch)[:, distributed.rank()]
            total = torch.zeros((), device=device)
            scales: deque[Tensor] = deque(maxlen=_TEMPERATURE_STEPS)
            objective.start_epoch(epoch)
            with seeded(device, seed, epoch, distributed.rank()):
                # A step must not read a tensor's value or copy from the host: a GPU would wait.
                fed = zip(feed(batches), targets[batches.to(device)], strict=True)
                for step, (pixels, labels) in enumerate(fed, epoch * steps):
                    optimiser.param_groups[0]["lr"] = rate_at(step, recipe.epochs * steps, recipe)
                    optimiser.zero_grad()
                    inputs = views(pixels)
                    with torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16):
                        loss = model(inputs, labels)
                    total += loss.detach()
                    if objective.last_scale is not None:
                        # Cloned, as a CUDA graph writes over its outputs at the next step.
                        scales.append(objective.last_scale.clone())
                    loss.backward()
                    optimiser.step()
            history.append({"loss": float(distributed.mean(total / steps))} | _temperatures(scales))
            _check_progress(history, objective.collapsed_loss(local_batch * world), recipe)
            due = time.monotonic() - saved > CHECKPOINT_SECONDS or epoch + 1 == recipe.epochs
            if checkpoint and due and distributed.rank() == 0:
                checkpoint.save(objective, optimiser, history)
                saved = time.monotonic()
            advance(1)
    return history


def _temperatures(scales: deque[Tensor]) -> dict[str, Any]:
    if not scales:
        return {}
    temperatures = 1 / torch.cat(list(scales)).cpu().clamp(min=1e-6)
    return {"temperature": temperatures.quantile(torch.tensor([0.05, 0.5, 0.95])).tolist()}


def _prepared_model(objective: Objective, device: torch.device, steps: int) -> Any:
    """The objective on its device, wrapped for several processes and compiled where they apply."""
    model: Any = objective.to(device).train()
    for module in objective.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    if distributed.world() > 1:
        # A pretrained trunk keeps a classifier that no loss reaches.
        unused = bool(objective.recipe.backbone) and not objective.recipe.frozen
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
    one_gpu = device.type == "cuda" and distributed.world() == 1
    wanted = objective.recipe.compile
    if wanted is None:
        wanted = one_gpu and steps >= _MIN_STEPS_TO_COMPILE and bool(find_spec("triton"))
    # Small images leave a GPU waiting for kernel launches, which a CUDA graph replays as one.
    return _compiled(model, "reduce-overhead" if one_gpu else None) if wanted else model


def _compiled(model: nn.Module, mode: str | None) -> Callable[..., Tensor]:
    """Compiling happens at the first step, and needs a C compiler and Python's headers."""
    from torch._dynamo.exc import TorchDynamoException

    current: Callable[..., Tensor] = torch.compile(model, mode=mode)

    def step(*inputs: Tensor) -> Tensor:
        nonlocal current
        try:
            return current(*inputs)
        except TorchDynamoException as error:
            cause = brief(getattr(error, "inner_exception", error))
            warn(f"torch.compile failed ({cause}), so training runs uncompiled, which is slower.")
            current = model
        return model(*inputs)

    return step


def _view_maker(
    objective: Objective, preprocessing: Preprocessing, device: torch.device
) -> Callable[[Tensor], Tensor]:
    mean, std = (
        torch.tensor(values, device=device)[:, None, None] for values in preprocessing.mean_and_std
    )
    kind, flip = objective.recipe.augment or objective.augment, objective.recipe.flip

    def views(pixels: Tensor) -> Tensor:
        images = (pixels.permute(0, 3, 1, 2).contiguous() / 255).repeat(objective.views, 1, 1, 1)
        normalised = (preprocessing.in_channels(augment(images, kind, flip)) - mean) / std
        return normalised.contiguous(memory_format=torch.channels_last)

    return views


def _view_picker(objective: Objective) -> Callable[[Tensor], Tensor]:
    def views(stored: Tensor) -> Tensor:
        """From [B, views, width]: different views of each image, as far as it has enough."""
        count, available = stored.shape[:2]
        order = torch.rand(count, available, device=stored.device).argsort(1)
        rows = torch.arange(count, device=stored.device)
        return torch.cat([stored[rows, order[:, n % available]] for n in range(objective.views)])

    return views


def _check_progress(history: History, collapsed: float | None, recipe: Recipe) -> None:
    """Stop if the loss is NaN, or is stuck at its `collapsed` value."""
    advice = "Lower learning_rate, or raise warmup."
    if not math.isfinite(history[-1]["loss"]):
        raise TauProbeError(f"The loss became NaN in epoch {len(history)}. {advice}")
    recent = history[math.ceil(recipe.warmup * recipe.epochs) :][-_COLLAPSE_EPOCHS:]
    if collapsed is not None and len(recent) == _COLLAPSE_EPOCHS:
        stuck = all(abs(record["loss"] - collapsed) < _COLLAPSE_TOLERANCE for record in recent)
        if stuck:
            raise TauProbeError(
                f"Training has collapsed: the loss is stuck at {collapsed:.3f}, its value when "
                f"every image has the same embedding. {advice}"
            )
