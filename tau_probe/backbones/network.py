"""What each library's adapter provides, and the helpers that they share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError


class Network(nn.Module):
    """Wraps a library's model. `forward` takes normalised [N, 3, H, W] pixels.

    It returns the model's own output, and ours by name: `features`, and where the model has
    them, `stages` (pooled, three quarters of the way up) and `logits`.
    """

    library: str

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, pixels: Tensor) -> tuple[Any, dict[str, Tensor]]:
        raise NotImplementedError

    def set_precision(self, dtype: torch.dtype) -> None:
        self.to(dtype)

    def save(self, folder: Path) -> None:
        """Write JSON and safetensors that this library's loader reads as `local-dir:`."""
        raise TauProbeError(
            "A module passed from Python cannot be bundled, as a probe stores no code. Pass it "
            "to Probe.load(..., backbone=module)."
        )

    def encode_text(self, texts: list[str]) -> tuple[Tensor, float]:
        """Embed texts in the space of `features`; also give the model's own logit scale."""
        raise TauProbeError(
            "Class names alone need an open_clip backbone, such as open_clip:ViT-B-32.openai."
        )


def stage_index(count: int) -> int:
    return min(count - 2, round(0.75 * count) - 1)


def find_stage(model: nn.Module) -> str | None:
    """Name a late block in the model's main stack, which is its heaviest ModuleList."""
    stacks = [
        (sum(p.numel() for p in module.parameters()), name, len(module))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) > 1
    ]
    if not stacks:
        return None
    _, name, count = max(stacks)
    return f"{name}.{stage_index(count)}"


@contextmanager
def tapped(model: nn.Module, name: str | None) -> Iterator[list[Any]]:
    """Collect what the named sub-module returns to this thread during the block."""
    seen: list[Any] = []
    thread = threading.get_ident()

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            seen.append(output)

    if name is None:
        yield seen
        return
    with model.get_submodule(name).register_forward_hook(keep):
        yield seen


def pool(output: Any, *, channels_last: bool = False) -> Tensor:
    """Average a feature map [N, C, H, W] or tokens [N, L, C] to float32 [N, C]."""
    values = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(values, Tensor):
        raise TauProbeError(
            f"The module returns a {type(output).__name__}, not a tensor. Name the layer that "
            "gives features with `layer=`."
        )
    if values.ndim == 4:
        values = values.mean((1, 2) if channels_last else (2, 3))
    elif values.ndim == 3:
        values = values.mean(1)
    return values.float()
