"""Everything that a probe does to an image, as one module."""

from torch import Tensor, nn

from tau_probe.backbones.backbone import Backbone
from tau_probe.detect.detector import Detector
from .resizing import Resize

OUTPUTS = ("score", "p_value", "is_ood", "label", "confidence")


class ProbeGraph(nn.Module):
    def __init__(self, backbone: Backbone, detector: Detector) -> None:
        super().__init__()
        self.resize = Resize(backbone.spec.preprocessing)
        self.backbone, self.detector = backbone, detector

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        found = self.detector(self.backbone(self.resize(image)))
        return {name: getattr(found, name) for name in OUTPUTS} | {"p_value": found.p_value.float()}
