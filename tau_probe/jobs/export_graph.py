"""Everything that a probe does to an image, as one module."""

from torch import Tensor, nn

from tau_probe.backbones.backbone import Backbone
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.detect.detector import Detector
from tau_probe.detect.patches.maps import resized
from .export_resize import Resize

OUTPUTS = ("score", "p_value", "is_ood", "label", "confidence")


class ProbeGraph(nn.Module):
    def __init__(
        self, backbone: Backbone, preprocessing: Preprocessing, detector: Detector
    ) -> None:
        super().__init__()
        self.resize, self.backbone, self.detector = Resize(preprocessing), backbone, detector
        self.outputs = list(OUTPUTS)
        if detector.calibration.coverage or detector.calibration.max_error:
            self.outputs += ["probabilities", "prediction_set", "abstain"]
        if detector.model.locates:
            self.outputs.append("map")

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        found = self.detector(self.backbone(self.resize(image), set(self.detector.model.widths)))
        if self.detector.model.locates:
            found = found._replace(map=resized(found.map, image.shape[1:3]))
        found = found._replace(p_value=found.p_value.float())
        return {name: getattr(found, name) for name in self.outputs}
