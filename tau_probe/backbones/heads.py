"""Recognising a classifier by what it computes: a linear layer, then at most an activation."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .network import Network, main_output

_ENDINGS = (
    nn.Identity(),
    nn.Softmax(1),
    nn.LogSoftmax(1),
    nn.Sigmoid(),
    nn.LogSigmoid(),
)


class Head(NamedTuple):
    name: str  # of the linear layer
    is_output: bool  # whether it runs last, and the model returns its output as it is


@torch.no_grad()
def find_head(network: Network, pixels: Tensor) -> Head | None:
    """The linear layer that gives the model's logits. None for a model that gives features."""
    calls: list[tuple[str, Tensor]] = []

    def note(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        calls.append((name, output.clone()))  # An in-place ReLU may follow.

    with ExitStack() as hooks:
        for name, module in network.model.named_modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        own = main_output(network.own_output(pixels))
    if own is None or own.ndim > 2:
        return None
    for name, logits in reversed(calls):
        if logits.numel() == own.numel() and _is_ending(logits, own, len(pixels)):
            return Head(name, logits is calls[-1][1] and torch.equal(logits, own))
    return None


def _is_ending(logits: Tensor, own: Tensor, count: int) -> bool:
    """Whether `own` is those logits, or their softmax or sigmoid, at some temperature."""
    logits, own = logits.reshape(count, -1), own.reshape(count, -1)
    if torch.allclose(functional.normalize(logits), own):
        return False  # an embedding
    spread = (logits - logits.mean(1, keepdim=True)).norm()
    scales = [(each - each.mean(1, keepdim=True)).norm() / spread for each in (own, own.log())]
    return any(
        torch.allclose(ending(scale * logits), own, rtol=1e-4, atol=1e-6)
        for scale in (1, *scales)
        for ending in _ENDINGS
    )
