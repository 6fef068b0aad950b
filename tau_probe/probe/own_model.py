"""What to ask of a backbone that is the user's own, and what to warn of."""

import os
from collections.abc import Sequence

from torch import nn

from tau_probe.backbones.adapters.module import PRE_LOGITS
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import warn
from tau_probe.detect.detector import Detector
from tau_probe.encode.encoder import Encoder
from .encoder_options import EncoderOptions

_MEMORISED = 0.97  # an out-of-fold accuracy


def with_features_before_head(options: EncoderOptions) -> EncoderOptions:
    if isinstance(options.get("backbone"), nn.Module) and options.get("layer") is None:
        return {**options, "layer": PRE_LOGITS}
    return options


def configured_classes(
    encoder: Encoder | None, images: Embeddings, stored: bool
) -> Sequence[str] | None:
    """The names in the model's config, unless the labels use others and so must be matched."""
    names = encoder.backbone().network.class_names() if encoder and not stored else None
    labels = set(filter(None, images.labels)) - {JUNK}
    usable = names and len(set(names)) == len(names) and (not labels or labels & set(names))
    return names if usable else None


def warn_if_trained_on(spec: BackboneSpec | None, detector: Detector) -> None:
    """A network finds the images that it learned from more familiar than any new one.

    Nothing in the features proves it, so this goes by where the weights came from.
    """
    own = spec and (not spec.name or "local-dir:" in spec.name or os.path.isdir(spec.name))
    answers = detector.answers
    accuracy = (
        float((answers.predicted == answers.targets).float().mean()) if len(answers.targets) else 0
    )
    if detector.own_head or (spec and (spec.checkpoint or spec.trained)):
        sign = "These weights are your own."
    elif own and accuracy >= _MEMORISED:
        sign = f"These weights are your own, and get {accuracy:.0%} of the images right."
    else:
        return
    warn(
        f"{sign} If the backbone was trained or fine-tuned on these images, far more than "
        f"{detector.alpha:.0%} of new ones will be flagged, and `confidence` is too high. Withhold "
        "some images from its training, and pass them as --calibration."
    )
