"""What to ask of a backbone that is the user's own, and what to warn of."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from tau_probe.backbones.adapters.module import PRE_LOGITS
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.detect.detector import Detector
from tau_probe.detect.diagnostics import Diagnostic
from tau_probe.encode.encoder import Encoder
from .encoder_options import EncoderSettings

_MEMORISED = 0.97  # an out-of-fold accuracy so high that the weights may have seen the images


def with_features_before_head(settings: EncoderSettings) -> EncoderSettings:
    if isinstance(settings.backbone, nn.Module) and settings.layer is None:
        return replace(settings, layer=PRE_LOGITS)
    return settings


def configured_classes(encoder: Encoder, images: Embeddings) -> Sequence[str] | None:
    """The names in the model's config, unless the labels use others and so must be matched."""
    names = encoder.backbone().network.class_names()
    if not names or len(set(names)) < len(names):
        return None
    labels = set(filter(None, images.labels)) - {JUNK}
    return names if not labels or labels & set(names) else None


@dataclass(frozen=True)
class MaybeTrainedOn(Diagnostic):
    alpha: float
    accuracy: float | None = None  # if that is what raised the doubt

    def __str__(self) -> str:
        cause = "These weights are your own"
        if self.accuracy is not None:
            cause += f", and get {self.accuracy:.0%} of the images right"
        return (
            f"{cause}. If the backbone was trained or fine-tuned on these images, far more than "
            f"{self.alpha:.0%} of new ones will be flagged, and `confidence` is too high. Withhold "
            f"some images from its training, and pass them as {argument('calibration')}."
        )


def training_diagnostics(spec: BackboneSpec | None, detector: Detector) -> list[Diagnostic]:
    """A network finds the images that it learned from more familiar than any new one.

    Nothing in the features proves it, so this goes by where the weights came from.
    """
    if detector.settings.uses_model_head or (spec and (spec.checkpoint or spec.trained)):
        return [MaybeTrainedOn(detector.alpha)]
    if spec is None:
        return []
    is_local = not spec.name or "local-dir:" in spec.name or os.path.isdir(spec.name)
    accuracy = detector.calibration.classifier.accuracy() or 0
    return [MaybeTrainedOn(detector.alpha, accuracy)] if is_local and accuracy >= _MEMORISED else []
