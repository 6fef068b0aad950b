"""The scorers of `inspect=True`, and when to suggest it."""

from torch.nn import functional as F

from tau_probe.core.arguments import argument
from tau_probe.detect.detector import Detector
from tau_probe.detect.scorers import SCORERS, Inspection, ScorerChoice
from tau_probe.encode.encoder import Encoder

_ALIKE = 0.55  # the mean correlation of two images' features; it only triggers advice


def with_inspection(scorer: ScorerChoice) -> ScorerChoice:
    """`inspect` first, in place of the default scorer or before the chosen ones."""
    chosen = [] if scorer == "auto" else SCORERS.build_all(scorer)
    own = [each for each in chosen if isinstance(each, Inspection)]
    return [*(own or [Inspection()]), *(each for each in chosen if each not in own)]


def inspection_advice(detector: Detector, encoder: Encoder | None) -> str:
    """For unlabelled images that all show nearly the same, as a production line's do."""
    features = detector.model.fitted_images.sample.features
    if encoder is None or len(detector.classes) > 1 or detector.model.locates or len(features) < 2:
        return ""
    # Correlations, since the features of a ReLU network all lie in one orthant anyway.
    total = F.normalize(features - features.mean(1, keepdim=True)).sum(0)
    count = len(features)
    if (total.square().sum() - count) / (count * (count - 1)) < _ALIKE:
        return ""
    return (
        "These images look much alike. If what may be wrong with one is small, or a part of it, "
        f"fit with {argument('inspect', True)}: it examines every patch, and shows where to look."
    )
