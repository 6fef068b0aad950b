"""Choosing the device, precision and batch size, and running a backbone with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from tau_probe.backbones.backbone import Backbone, PixelsToOutputs, test_pattern
from tau_probe.backbones.batchnorm import folded_copy
from tau_probe.backbones.network import Wanted
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import TauProbeError, brief
from .runner import Pending, Runner

PRECISIONS = ("auto", "fp32", "bf16", "int8")
# On a CPU, activations that outgrow its caches slow each image down.
_IMAGES_A_BATCH = {"cpu": 8, "mps": 32, "cuda": 128}  # of 224 x 224
_SIZES_KEPT = 8


@dataclass(frozen=True)
class Runtime:
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise TauProbeError(f"The precision must be one of {', '.join(PRECISIONS)}.")
        if self.batch_size is not None and self.batch_size < 1:
            raise TauProbeError("The batch size must be at least 1.")

    def torch_device(self) -> torch.device:
        if self.precision == "int8" and self.device not in ("auto", "cpu"):
            raise TauProbeError("int8 runs on the CPU only.")
        if self.device == "auto":
            present = torch.accelerator.current_accelerator(check_available=True)
            return present if present and self.precision != "int8" else torch.device("cpu")
        try:
            return torch.zeros(1, device=self.device).cpu().to(self.device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise TauProbeError(f"Cannot use the device {self.device!r}: {brief(error)}") from error

    def resolved_precision(self) -> str:
        if self.precision != "auto":
            return self.precision
        return "bf16" if _has_bf16(self.torch_device()) else "fp32"  # fp16 overflows in some ViTs.

    def for_probe(self, fitted_in: str | None) -> "Runtime":
        """Nothing has shown that bf16 suits the images of a probe that was fitted in fp32."""
        stays = (self.precision, fitted_in) == ("auto", "fp32")
        return replace(self, precision="fp32") if stays else self

    def batch_for(self, preprocessing: Preprocessing) -> int:
        kind = self.torch_device().type
        images = _IMAGES_A_BATCH.get(kind, _IMAGES_A_BATCH["mps"])
        if kind == "cpu":  # A graph gives each core an image of its own.
            images = max(images, torch.get_num_threads())
        height, width = preprocessing.size
        return self.batch_size or max(1, min(128, images * 224 * 224 // (height * width)))


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(cpu_capabilities().get("avx512_bf16"))


def cpu_capabilities() -> Mapping[str, object]:
    """Empty on torch 2.9, which does not report them."""
    found: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return found


class TorchRunner(Runner):
    """A tuned copy of a backbone."""

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        self.device = runtime.torch_device()
        self._largest_batch: int | None = None
        with torch.inference_mode(False):
            model = folded_copy(backbone, test_pattern(backbone.spec.preprocessing))
            assert isinstance(model, PixelsToOutputs)
            model.dtype = (
                torch.bfloat16 if runtime.resolved_precision() == "bf16" else torch.float32
            )
            model.network.set_precision(model.dtype)
            for module in model.modules():
                if isinstance(module, torch.nn.Conv2d):
                    module.to(memory_format=torch.channels_last)
            self.model = model.to(self.device)
        self.model.network.tune()
        self._at = lru_cache(_SIZES_KEPT)(self.model.at)

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        outputs = self._in_parts(pixels, wanted)
        return lambda: outputs

    def _in_parts(self, pixels: Tensor, wanted: Wanted) -> dict[str, Tensor]:
        while True:
            size = min(len(pixels), self._largest_batch or len(pixels))
            try:
                parts = [self._forward(part, wanted) for part in pixels.split(size)]
                return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise TauProbeError(
                        f"One image does not fit in the memory of {self.device}. Use a smaller "
                        "backbone or --image-size, or --device cpu."
                    ) from error
                self._largest_batch = size // 2

    @torch.inference_mode()
    def _forward(self, pixels: Tensor, wanted: Wanted) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, enabled=False):  # A caller's would change features.
            model = self._at(tuple(pixels.shape[1:3]))
            outputs = model(pixels.to(self.device, non_blocking=pixels.is_pinned()), wanted)
        return {name: value.cpu() for name, value in outputs.items()}
