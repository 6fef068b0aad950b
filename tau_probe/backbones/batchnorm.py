"""Folding each BatchNorm into the convolution before it, in any model."""

import copy
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

_TOLERANCE = 1e-3  # relative: above fp32's rounding, and below a wrong fold's error


def folded_copy(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy that computes the same outputs; unfolded if folding would change them."""
    folded = copy.deepcopy(model)
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return folded
    expected, pairs = _trace(folded, example)
    names = {module: name for name, module in folded.named_modules()}
    for conv, norm in pairs:
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # timm's BatchNormAct2d applies its activation too.
        folded.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    # Tracing cannot see a second use of a convolution's output, nor standardised weights.
    actual = folded(example)
    same = all(
        (actual[name] - value).norm() <= _TOLERANCE * value.norm()
        for name, value in expected.items()
    )
    return folded if same else copy.deepcopy(model)


def _trace(model: nn.Module, example: Tensor) -> tuple[dict[str, Tensor], list[tuple[Any, Any]]]:
    """The outputs, and each convolution and BatchNorm that run once, one feeding the other."""
    made_by: dict[int, tuple[nn.Module, Tensor]] = {}  # holding the tensor keeps its id unique
    pairs = []
    calls = Counter[nn.Module]()

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            made_by[id(output)] = (module, output)
        elif id(inputs[0]) in made_by and module.running_mean is not None:
            pairs.append((made_by[id(inputs[0])][0], module))

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_hook(record))
        outputs = model(example)
    return outputs, [(conv, norm) for conv, norm in pairs if calls[conv] == calls[norm] == 1]
