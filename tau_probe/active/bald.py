"""The encoder that the `bald` strategy embeds with."""

import torch
from torch import Tensor

from tau_probe.backbones.dropout import BaldHead, with_bald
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
    if encoder.head is not None:

        def logits_of(features: Tensor) -> Tensor:
            batch = classifier.batch({"features": features.to(model.device)})
            return classifier.label_logits(batch).cpu()

        with torch.random.fork_rng(devices=[]):  # Describing a head runs it once.
            return encoder.with_head(BaldHead(encoder.head, logits_of, passes), "bald")
    backbone = with_bald(encoder.backbone(), classifier.weight, classifier.bias, passes)
    return Encoder(backbone.spec, encoder.runtime, backbone=backbone)
