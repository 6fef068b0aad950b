"""The settings that a backbone runs with: device, precision and batch size."""

from dataclasses import dataclass, replace

import torch

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief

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
        if self.device == "auto":
            present = torch.accelerator.current_accelerator(check_available=True)
            return present if present and self.precision != "int8" else torch.device("cpu")
        try:
            # A round trip shows that the device works, and gives its full name, such as cuda:0.
            return torch.zeros(1, device=self.device).cpu().to(self.device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise TauProbeError(f"Cannot use the device {self.device!r}: {brief(error)}") from error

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
