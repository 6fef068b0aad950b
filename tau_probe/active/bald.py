"""The encoder that the `bald` strategy embeds with."""

from tau_probe.backbones.dropout import with_bald
from tau_probe.core.errors import TauProbeError
from tau_probe.detect.model import Model
from tau_probe.encode.encoder import Encoder
from .strategies import Strategy


def encoder_for(
    encoder: Encoder | None, model: Model, strategy: Strategy, passes: int = 50
) -> Encoder | None:
    """The probe's own encoder, unless the strategy needs dropout passes, which are never cached."""
    if strategy.output != "bald":
        return encoder
    classifier = model.classifier
    if encoder is None or classifier is None:
        raise TauProbeError("bald needs a probe that was trained on labelled images, with dropout.")
    backbone = with_bald(encoder.backbone(), classifier.weight, classifier.bias, passes)
    return Encoder(backbone.spec, encoder.runtime, backbone=backbone)
