"""What to ask of a backbone that is the user's own, and whether it has seen the images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from tau_probe.backbones.adapters.module import PRE_LOGITS
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.detect.detector import Detector
from tau_probe.detect.diagnostics import Diagnostic
from tau_probe.detect.model_classes import as_logits
from tau_probe.detect.settings import FitSettings
from tau_probe.encode.encoder import Encoder
from .encoder_options import EncoderSettings

_MEMORISED = 0.97  # an out-of-fold accuracy so high that the weights may have seen the images
_TRAINED_HEAD = 0.8  # A head that gets this share right was trained on these classes.
_IMAGENET_CLASSES = 1000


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


def may_have_trained_on(
    spec: BackboneSpec | None, settings: FitSettings, images: Embeddings
) -> bool:
    """A network finds the images that it learned from more familiar than any new one.

    Nothing in the features proves it, so this goes by where the weights came from, and by whether
    the network has a head for these very classes.
    """
    if settings.uses_model_head or (spec and (spec.checkpoint or spec.was_trained_here)):
        return True
    rows = [row for row, label in enumerate(images.labels) if label and label != JUNK]
    if "logits" not in images.extras or not rows:
        return False
    logits = as_logits(images.extras["logits"][rows], "logits")
    classes, targets = np.unique([images.labels[row] or "" for row in rows], return_inverse=True)
    if logits.shape[1] != len(classes):
        return False
    from scipy.optimize import linear_sum_assignment

    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (targets, logits.argmax(1).numpy()), 1)
    recalls = confusion / confusion.sum(1, keepdims=True)
    return bool(recalls[linear_sum_assignment(recalls, maximize=True)].mean() >= _TRAINED_HEAD)


def has_own_head(spec: BackboneSpec | None) -> bool:
    """Whether its logits are worth reading to see what it trained on. ImageNet's are not."""
    return spec is not None and 0 < spec.widths.get("logits", 0) < _IMAGENET_CLASSES


@dataclass(frozen=True)
class MaybeTrainedOn(Diagnostic):
    alpha: float
    accuracy: float

    def __str__(self) -> str:
        return (
            f"These weights are your own, and get {self.accuracy:.0%} of the images right. If the "
            f"backbone was fine-tuned on these images, far more than {self.alpha:.0%} of new ones "
            f"will be flagged. Then pass others as {argument('calibration')}."
        )


def training_diagnostics(spec: BackboneSpec | None, detector: Detector) -> list[Diagnostic]:
    """Local weights with no head may be a pretrained network's, or one whose head was cut off."""
    if spec is None or detector.calibrated != "out-of-fold":
        return []
    is_local = not spec.name or "local-dir:" in spec.name or os.path.isdir(spec.name)
    accuracy = detector.calibration.classifier.accuracy() or 0
    return [MaybeTrainedOn(detector.alpha, accuracy)] if is_local and accuracy >= _MEMORISED else []
