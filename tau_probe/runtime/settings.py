"""The settings that a backbone runs with: device, precision and batch size."""

from dataclasses import dataclass, replace

import torch

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.arguments import argument
from tau_probe.core.devices import CPU
from tau_probe.core.errors import TauProbeError
from .device_choice import automatic_device, named_device, passed_over

PRECISIONS = ("auto", "fp32", "bf16", "int8")
# Default batch sizes, for images of `_REFERENCE_PIXELS`. The CPU's is small because activations
# that outgrow its caches slow each image down. The others are round numbers, not tuned.
_BATCH_SIZES = {"cpu": 8, "mps": 32, "cuda": 128}
_REFERENCE_PIXELS = 224 * 224
_MAX_DEFAULT_BATCH = 128  # a bound on the decoded images that wait in memory


@dataclass(frozen=True)
class Runtime:
    """The settings as the user gave them. The methods resolve `auto` and None."""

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
            raise TauProbeError(
                f"int8 runs on the CPU only. Leave out {argument('device', self.device)}."
            )
        if self.device != "auto":
            return named_device(self.device)
        return CPU if self.precision == "int8" else automatic_device().device

    def description(self, engine: str = "torch") -> str:
        """One line: the device, runtime and precision, and why a GPU was passed over."""
        device, precision = self.torch_device(), self.resolved_precision()
        line = f"Running on {device} with {engine} in {precision}."
        if precision == "int8" and self.device == "auto" and torch.accelerator.is_available():
            return f"{line} The GPU was passed over: int8 runs on the CPU only."
        return f"{line} {passed_over()}".strip() if device == CPU else line

    def resolved_precision(self) -> str:
        if self.precision != "auto":
            return self.precision
        return "bf16" if _has_bf16(self.torch_device()) else "fp32"  # fp16 overflows in some ViTs.

    def for_probe(self, fitted_in: str | None) -> "Runtime":
        """Resolve `auto` to fp32 for a probe fitted in fp32: bf16 was not checked on its images."""
        if self.precision == "auto" and fitted_in == "fp32":
            return replace(self, precision="fp32")
        return self

    def batch_for(self, preprocessing: Preprocessing) -> int:
        """The batch size. The default holds about the same number of pixels at any image size."""
        if self.batch_size is not None:
            return self.batch_size
        kind = self.torch_device().type
        images = _BATCH_SIZES.get(kind, _BATCH_SIZES["mps"])
        if kind == "cpu":  # A graph gives each core an image of its own.
            images = max(images, torch.get_num_threads())
        height, width = preprocessing.size
        scaled = images * _REFERENCE_PIXELS // (height * width)
        return max(1, min(_MAX_DEFAULT_BATCH, scaled))


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8  # Ampere and later
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # torch 2.9 lacks it.
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
