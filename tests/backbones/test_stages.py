"""`stages` is computed when it is asked for, or when there is no `layers` to use instead."""

from dataclasses import replace

import pytest
import torch
from samples import files

from tau_probe.backbones import loader
from tau_probe.backbones.adapters.timm import TimmNetwork
from tau_probe.backbones.adapters.trained import EncoderConfig, EncoderNetwork
from tau_probe.backbones.backbone import Backbone
from tau_probe.backbones.dropout import with_bald
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader
from tau_probe.runtime.settings import Runtime

PIXELS = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()


def extras(backbone, data, *wanted):
    encoder = Encoder(backbone.spec, Runtime("cpu", "fp32"), backbone=backbone)
    return set(Reader(data, labelled=False).read(encoder, Request(frozenset(wanted))).extras)


def test_it_is_computed_only_if_wanted(backbone, data):
    loaded = loader.from_name(backbone)
    assert "stages" not in loaded(PIXELS, {"layers"})
    assert extras(loaded, data.test, "layers") == {"layers"}
    assert extras(loaded, data.test, "layers", "stages") == {"layers", "stages"}


def test_it_stands_in_for_layers_on_a_backbone_without_them(backbone, data, monkeypatch):
    monkeypatch.setattr(TimmNetwork, "_intermediates", None)
    assert extras(loader.from_name(backbone), data.test, "layers") == {"stages"}


def test_images_can_join_stored_embeddings_that_have_no_layers(backbone, data):
    loaded = loader.from_name(backbone)
    widths = {name: loaded.spec.widths[name] for name in ("features", "stages")}
    stored = Encoder(replace(loaded.spec, widths=widths), Runtime("cpu", "fp32")).embed(data.test)
    assert extras(loaded, [stored, files(data.pool)[0]], "layers") == {"stages"}


@pytest.mark.parametrize("wrapped", ["resnet", "resnet with bald", "pretrained trunk"])
def test_a_trained_encoder_gives_its_trunks(wrapped, backbone):
    settings = Preprocessing(32, 32)
    if wrapped == "pretrained trunk":
        trunk = Backbone(loader.from_name(backbone).network, "trunk", settings)
        config = EncoderConfig(trunk.spec.widths["features"], "timm")
        trained = Backbone(EncoderNetwork(config, trunk.network), "trained", settings)
        expected = trunk(PIXELS)["stages"]
    else:
        trained = Backbone(EncoderNetwork(EncoderConfig(32, dropout=0.5)), "trained", settings)
        expected = trained.network.model(trained.normalise(PIXELS))[2].mean((2, 3))
    if wrapped == "resnet with bald":
        trained = with_bald(trained, torch.ones(2, 32), torch.zeros(2), passes=2)
    torch.testing.assert_close(trained(PIXELS, {"stages"})["stages"], expected)
