"""Any `nn.Module` as a backbone. Its blocks are found by hooking one forward pass."""

import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from tau_probe.backbones.depths import Depth
from tau_probe.backbones.network import ForwardResult, Indices, Network, main_output, pool, tapped
from tau_probe.core.errors import TauProbeError, some

PRE_LOGITS = "pre_logits"  # as `layer`: the input of the module's last linear layer
_STRIDES = (1, 2, 4, 8, 16, 32, 64)


class _DeepEnoughError(Exception):
    """Ends a pass whose remaining layers nobody needs."""


class ModuleNetwork(Network):
    """Features are the module's output, that of the named layer, or the input of its head."""

    library = "module"

    def __init__(self, model: nn.Module, layer: str | None) -> None:
        super().__init__(model)
        names = dict(model.named_modules())
        if layer not in (None, PRE_LOGITS) and layer not in names:
            children = [name for name, _ in model.named_children()]
            raise TauProbeError(f"The module has no layer {layer!r}. It has {some(children, 12)}.")
        self.layer = layer
        self.reads_head = layer == PRE_LOGITS and layer not in names
        self.head: str | None = None  # the linear layer that makes the module's output
        self.gives_probabilities = False  # Stored probes with no `logits_layer` read their log.
        self.taps: list[str] = []  # the sub-module that ends each depth

    def survey(self, pixels: Tensor) -> dict[str, Tensor]:
        self.takes_channels_last = _runs_channels_last(self.model, pixels)
        calls: list[tuple[str, Any]] = []

        def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            calls.append((name, output))

        with ExitStack() as hooks, torch.no_grad():
            for name, module in self.model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
            own = _logits(self.own_output(pixels))
        names = [name for name, _ in calls]
        called_once = [(n, v) for n, v in calls if isinstance(v, Tensor) and names.count(n) == 1]
        self.taps = _blocks(self.model, called_once) or _stages(called_once, pixels.shape[2:])
        linears = [(n, v) for n, v in calls if isinstance(self.model.get_submodule(n), nn.Linear)]
        if own is not None and linears and linears[-1][1].shape == own.shape:
            self.head = linears[-1][0]
            self.gives_probabilities = torch.allclose(own, linears[-1][1].softmax(1))
        if self.logits_layer is not None:
            self.head = self.logits_layer
        return super().survey(pixels)

    def own_output(self, pixels: Tensor) -> Any:
        if not self.takes_channels_last:
            pixels = pixels.clone(memory_format=torch.contiguous_format)
        return self.model(pixels)

    def adopt_survey(self, other: Self) -> None:
        super().adopt_survey(other)
        self.head, self.taps = other.head, other.taps
        self.gives_probabilities = other.gives_probabilities
        self.takes_channels_last = other.takes_channels_last

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        if self.reads_head and self.head is None:
            raise TauProbeError(
                "The module does not end in a linear layer. Name the layer that gives features "
                "with `layer=`."
            )
        source = self.head if self.reads_head else self.layer
        with ExitStack() as hooks:
            seen = hooks.enter_context(tapped(self.model, source, inputs=self.reads_head))
            inner = self._tap(hooks, indices)
            own = self.own_output(pixels)
        if source is not None and not seen:
            raise TauProbeError(f"The module never calls its layer {self.layer!r}.")
        features = pool(seen[-1] if seen else own)
        outputs = {"features": torch.atleast_2d(features)}  # `squeeze()` drops a batch of one.
        if (seen or self.head is not None) and (logits := _logits(own)) is not None:
            logits = logits.float()
            if self.gives_probabilities:
                logits = logits.clamp_min(torch.finfo(torch.float32).tiny).log()
            outputs["logits"] = logits
        return ForwardResult(own, outputs, [_depth(each[0], pixels) for each in inner])

    def run_until(self, pixels: Tensor, indices: Sequence[int]) -> Sequence[Depth]:
        thread = threading.get_ident()

        def stop(*_: object) -> None:
            if threading.get_ident() == thread:
                raise _DeepEnoughError

        with ExitStack() as hooks, suppress(_DeepEnoughError):
            inner = self._tap(hooks, indices)
            last = self.model.get_submodule(self.taps[max(indices)])
            hooks.enter_context(last.register_forward_hook(stop))
            self.own_output(pixels)
        return [_depth(each[0], pixels) for each in inner]

    def _tap(self, hooks: ExitStack, indices: Indices) -> list[list[Tensor]]:
        names = self.taps if indices is None else [self.taps[index] for index in indices]
        return [hooks.enter_context(tapped(self.model, name)) for name in names]


def _runs_channels_last(model: nn.Module, pixels: Tensor) -> bool:
    def laid_out(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.contiguous(memory_format=torch.channels_last)

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_hook(laid_out))
        try:
            model(pixels)
        except RuntimeError:
            return False
    return True


def _logits(own: Any) -> Tensor | None:
    values = main_output(own)
    return values if values is not None and values.ndim == 2 else None


def _depth(values: Tensor, pixels: Tensor) -> Depth:
    return Depth.of_map(values) if values.ndim == 4 else Depth.of_tokens(values, pixels.shape[2:])


def _blocks(model: nn.Module, calls: list[tuple[str, Tensor]]) -> list[str]:
    """A transformer's blocks: the most siblings of one class that give tokens of one shape."""
    siblings: dict[object, list[str]] = {}
    for name, values in calls:
        block = model.get_submodule(name)
        if values.ndim == 3 and next(block.children(), None) is not None:
            key = (name.rpartition(".")[0], type(block), values.shape)
            siblings.setdefault(key, []).append(name)
    return max((names for names in siblings.values() if len(names) > 1), key=len, default=[])


def _stages(calls: list[tuple[str, Tensor]], size: Sequence[int]) -> list[str]:
    """A CNN's stages: the last sub-module to give a map at each stride."""
    ends = {}
    for name, values in calls:
        if values.ndim != 4 or min(values.shape[2:]) <= 1:
            continue
        for stride in _STRIDES:
            # Padding changes a map's side a little, so take the nearest power of two.
            sides = zip(values.shape[2:], size, strict=True)
            if all(abs(math.log2(side * stride / full)) < 0.5 for side, full in sides):
                ends[stride] = name
    return [ends[stride] for stride in sorted(ends)]
