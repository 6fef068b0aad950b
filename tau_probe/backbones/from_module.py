"""Any `nn.Module` as a backbone."""

from typing import Any

from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, some
from .network import Network, pool, tapped


class ModuleNetwork(Network):
    """Features are the module's output, or that of the named layer."""

    library = "module"

    def __init__(self, model: nn.Module, layer: str | None) -> None:
        super().__init__(model)
        if layer is not None and layer not in dict(model.named_modules()):
            children = [name for name, _ in model.named_children()]
            raise TauProbeError(f"The module has no layer {layer!r}. It has {some(children, 12)}.")
        self.layer = layer

    def forward(self, pixels: Tensor) -> tuple[Any, dict[str, Tensor]]:
        with tapped(self.model, self.layer) as seen:
            own = self.model(pixels)
        if self.layer is not None and not seen:
            raise TauProbeError(f"The module never calls its layer {self.layer!r}.")
        return own, {"features": pool(seen[-1] if seen else own)}
