"""The encoder that the `bald` strategy embeds with."""

from tau_probe.backbones.dropout import with_bald
from tau_probe.core.errors import TauProbeError
from tau_probe.encode.encoder import Encoder
from tau_probe.probe.probe import Probe


def encoder_for(probe: Probe, strategy: str, passes: int = 50) -> Encoder | None:
    """The probe's own encoder, unless the strategy needs dropout passes, which are never cached."""
    encoder, classifier = probe._encoder, probe._state.head.classifier
    if strategy != "bald":
        return encoder
    if encoder is None or classifier is None:
        raise TauProbeError("bald needs a probe that was trained on labelled images, with dropout.")
    backbone = with_bald(encoder.backbone(), classifier.weight, classifier.bias, passes)
    return Encoder(backbone.spec, encoder.runtime, backbone=backbone)
