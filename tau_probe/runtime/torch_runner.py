"""Running a backbone in torch, on any device."""

from functools import lru_cache

import torch
from torch import Tensor

from tau_probe.backbones.backbone import Backbone, PixelsToOutputs, test_pattern
from tau_probe.backbones.batchnorm import folded_copy
from tau_probe.backbones.network import Wanted
from tau_probe.core.arguments import argument
from tau_probe.core.devices import is_out_of_memory, using
from tau_probe.core.errors import TauProbeError, brief
from .runner import Pending, Runner

_CACHED_SIZES = 8  # a bound on memory: each input size has its own position embeddings


class TorchRunner(Runner):
    """Runs a copy of the backbone that has its BatchNorms folded and is laid out channels-last."""

    def __init__(self, backbone: Backbone, device: torch.device, precision: str) -> None:
        self.device, self._precision = device, precision
        self._largest_batch: int | None = None  # set once the device has run out of memory
        with torch.inference_mode(False):
            model = folded_copy(backbone, test_pattern(backbone.spec.preprocessing))
            assert isinstance(model, PixelsToOutputs)
            model.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            model.network.set_precision(model.dtype)
            for module in model.modules():
                if isinstance(module, torch.nn.Conv2d) and model.network.takes_channels_last:
                    module.to(memory_format=torch.channels_last)
            with using(device):
                self.model = model.to(device)
        self.model.network.tune()
        self._model_for_size = lru_cache(_CACHED_SIZES)(self.model.at)

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        with using(self.device):
            outputs = self._forward_within_memory(pixels, wanted)
            if not _are_finite(outputs):
                self._check_device(wanted)
        return lambda: outputs

    def _check_device(self, wanted: Wanted) -> None:
        """The test pattern was finite when loaded. If it is not here, no image is at fault."""
        if not _are_finite(self._forward(test_pattern(self.model.preprocessing), wanted)):
            raise TauProbeError(
                f"The backbone gives NaN or infinite outputs on {self.device} in "
                f"{self._precision}. Try another {argument('device')} or {argument('precision')}."
            )

    def _forward_within_memory(self, pixels: Tensor, wanted: Wanted) -> dict[str, Tensor]:
        """Halve the batch until it fits, and keep to that size from then on."""
        while True:
            size = min(len(pixels), self._largest_batch or len(pixels))
            try:
                parts = [self._forward(part, wanted) for part in pixels.split(size)]
                return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise TauProbeError(
                        f"torch cannot run the backbone on {self.device} in {self._precision} "
                        f"({brief(error)}). Try another {argument('device')} or "
                        f"{argument('precision')}."
                    ) from error
                if size == 1:
                    raise TauProbeError(
                        f"One image does not fit in the memory of {self.device}. Use a smaller "
                        f"backbone or {argument('image_size')}, or {argument('device', 'cpu')}."
                    ) from error
                self._largest_batch = size // 2

    @torch.inference_mode()
    def _forward(self, pixels: Tensor, wanted: Wanted) -> dict[str, Tensor]:
        # If the caller has autocast on, it would change the features.
        with torch.autocast(self.device.type, enabled=False):
            model = self._model_for_size(tuple(pixels.shape[1:3]))
            outputs = model(pixels.to(self.device, non_blocking=pixels.is_pinned()), wanted)
        return {name: value.cpu() for name, value in outputs.items()}


def _are_finite(outputs: dict[str, Tensor]) -> bool:
    return all(value.sum().isfinite() for value in outputs.values())
