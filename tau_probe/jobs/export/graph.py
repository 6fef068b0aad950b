"""Everything that a probe does to an image, as one module."""

import torch
from torch import Tensor, nn

from tau_probe.backbones.backbone import Backbone
from tau_probe.detect.detector import PROBABILITIES
from tau_probe.detect.state import State

from .resizing import Resize

OUTPUTS = ("score", "p_value", "is_ood", "label", "confidence")


class ProbeGraph(nn.Module):
    """`label` indexes the classes. What a probe lacks is NaN, or -1 for the label."""

    def __init__(self, backbone: Backbone, state: State) -> None:
        super().__init__()
        self.resize = Resize(backbone.spec.preprocessing)
        self.backbone, self.head = backbone, state.head
        self._flagged_rank = state.head.highest_flagged_rank(state.alpha)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        found = self.head(self.backbone(self.resize(image)))
        score = found["scores"][:, 0]
        blank, size = torch.full_like(score, torch.nan), self.head.calibration_size
        p_value, is_ood = blank, torch.zeros_like(score, dtype=torch.bool)
        if size:
            ranks = 1 + (self.head.calibration[0] >= score[:, None]).long().sum(1)
            p_value, is_ood = ranks.float() / (size + 1), ranks <= self._flagged_rank
        label, confidence = torch.full_like(score, -1, dtype=torch.long), blank.clone()
        if PROBABILITIES in found:
            label, confidence = found[PROBABILITIES].argmax(1), found[PROBABILITIES].amax(1)
        return dict(zip(OUTPUTS, (score, p_value, is_ood, label, confidence), strict=True))
