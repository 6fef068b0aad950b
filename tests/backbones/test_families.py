"""Families that need care, each against its own library on a tiny configuration."""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from expected import own_weights
from torch import nn

from tau_probe import Preprocessing, Probe, TauProbeError, TauProbeWarning, embed
from tau_probe.backbones import loader
from tau_probe.encode.encoder import Encoder
from tau_probe.runtime.settings import Runtime

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = {"image_size": 32, "patch_size": 8, "intermediate_size": 16, **SIZES}
PLAIN = Preprocessing(32, 32, mean=0, std=1)
PIXELS = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
FLOATS = PIXELS.permute(0, 3, 1, 2) / 255


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def outputs(model, **options):
    return loader.from_module(model.eval(), preprocessing=PLAIN, **options)(PIXELS)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def saved(model):
    import transformers

    model.eval().save_pretrained("model")
    size = {"height": 32, "width": 32}
    transformers.ViTImageProcessor(size=size, do_normalize=False).save_pretrained("model")
    return "transformers:model"


def test_dinov3_goes_through_its_final_norm():
    import transformers

    model = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**VIT))
    close(outputs(model)["features"], model(FLOATS).pooler_output)


def test_ijepa_has_no_class_token():
    import transformers

    model = transformers.IJepaModel(transformers.IJepaConfig(**VIT))
    close(outputs(model)["features"], model(FLOATS).last_hidden_state.mean(1))


def test_vit_mae_sees_every_patch_in_its_place():
    import transformers

    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT))
    found = loader.from_name(saved(model))(PIXELS, {"features", "patches"})
    close(outputs(model)["features"], found["features"])
    assert model.config.mask_ratio == 0.75
    model.config.mask_ratio = 0.0
    own = model(FLOATS, noise=torch.arange(16.0).repeat(2, 1), output_hidden_states=True)
    close(found["features"], own.last_hidden_state[:, 0])
    close(found["patches"].flatten(1, 2)[..., :16], model.layernorm(own.hidden_states[1])[:, 1:])


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_clip_and_siglip_classifiers(family):
    import transformers

    names = {0: "cat", 1: "dog", 2: "eel"}
    config = getattr(transformers, f"{family}Config")(vision_config=VIT, id2label=names)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    backbone = loader.from_name(saved(model))
    found = backbone(PIXELS)
    close(found["logits"], model(FLOATS).logits)
    close(model.classifier(found["features"]), found["logits"])
    assert backbone.network.class_names() == ["cat", "dog", "eel"]
    assert "layers" in found


def test_naflex_is_refused_by_name():
    import transformers

    config = transformers.Siglip2Config(vision_config={"patch_size": 8, **SIZES})
    with pytest.raises(TauProbeError, match="NaFlex"):
        loader.from_name(saved(transformers.Siglip2ForImageClassification(config)))


@own_weights
def test_a_transformers_classifier_bundles_without_its_processor(data):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    close(outputs(model)["logits"], model(FLOATS).logits)
    probe = Probe.fit(data.train, backbone=model, preprocessing=PLAIN, precision="fp32")
    assert probe.encoder.backbone().network.class_names() is None  # LABEL_0, LABEL_1
    probe.save("probe", bundle=True)
    again = Probe.load("probe", precision="fp32")
    close(again.embed(data.test).features, probe.embed(data.test).features)


def tnt():
    from timm.models.tnt import TNT

    sizes = {"embed_dim": 16, "inner_dim": 4, "num_heads_inner": 1, "num_heads_outer": 2}
    return TNT(img_size=32, patch_size=8, depth=4, **sizes), 2


def volo():
    from timm.models.volo import VOLO

    sizes = {"embed_dims": (8, 16, 16, 16), "num_heads": (2, 2, 2, 2), "stem_hidden_dim": 4}
    return VOLO(layers=(1, 1, 1, 1), img_size=32, **sizes), 2


def sam():
    from timm.models.vision_transformer_sam import VisionTransformerSAM

    sizes = {"embed_dim": 16, "num_heads": 2, "neck_chans": 8, "window_size": 2}
    return VisionTransformerSAM(img_size=32, patch_size=8, depth=4, **sizes), 2


@pytest.mark.parametrize("build", [tnt, volo, sam])
def test_timm_stages_are_pooled_over_the_image(build):
    model, index = build()
    model.pretrained_cfg = {}
    (own,) = model.eval().forward_intermediates(FLOATS, [index], intermediates_only=True)
    close(outputs(model)["stages"], own.mean((2, 3)))


def test_a_probe_from_before_a_correction_says_to_fit_again(backbone):
    now = loader.from_name(backbone).spec
    for before in (
        replace(now, widths=now.widths | {"stages": 4}),
        replace(now, signature=[-value for value in now.signature]),
    ):
        with pytest.raises(TauProbeError, match="corrected them. Fit again"):  # noqa: RUF043
            Encoder(before, Runtime()).backbone()


def test_openai_clip_from_the_hub_gets_quickgelu_unless_a_probe_had_none(monkeypatch, timm_model):
    import timm

    asked = []
    monkeypatch.setattr(timm.models, "resolve_model_input_args", lambda name, _: {"name": name})
    monkeypatch.setattr(timm, "create_model", lambda name, **_: asked.append(name) or timm_model)
    hub = "hf-hub:timm/vit_base_patch32_clip_224.openai"
    spec = loader.from_name(hub).spec
    loader.from_spec(replace(spec, name=hub, revision=None))
    assert asked == ["vit_base_patch32_clip_quickgelu_224.openai", hub]


def test_a_probe_asks_for_its_revision_first(monkeypatch, timm_model):
    import timm

    def create(name, **_):
        asked.append(name)
        if "@" in name:
            raise OSError("This mirror lacks that commit.")
        return timm_model

    asked = []
    monkeypatch.setattr(timm.models, "resolve_model_input_args", lambda name, _: {"name": name})
    monkeypatch.setattr(timm, "create_model", create)
    monkeypatch.setattr("tau_probe.backbones.adapters.timm.cached_revision", lambda *_: "abc")
    loader.from_spec(loader.from_name("hf-hub:some/model").spec)
    assert asked == ["hf-hub:some/model", "hf-hub:some/model@abc", "hf-hub:some/model"]


@own_weights
def test_tied_and_channels_last_weights_bundle(timm_model, data):
    import timm

    model = timm.create_model("test_resnet").eval().to(memory_format=torch.channels_last)
    model.layer1[0].bn1.bias = model.bn1.bias
    probe = Probe.fit(data.train, backbone=model, image_size=32, precision="fp32")
    probe.save("probe", bundle=True)
    again = Probe.load("probe", precision="fp32")
    close(again.embed(data.test).features, probe.embed(data.test).features)


def test_class_names_from_a_timm_config(backbone):
    config = Path(shutil.copytree(backbone.removeprefix("local-dir:"), "named"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"label_names": [*"gfedcba"]}))
    assert loader.from_name("local-dir:named").network.class_names() == [*"gfedcba"]
    assert loader.from_name(backbone).network.class_names() is None


def test_a_timm_training_checkpoint(timm_model):
    state = timm_model.state_dict()
    raw = state | {"fc.bias": state["fc.bias"] + 1}
    arguments = argparse.Namespace(model="test_resnet", img_size=32, mean=[0] * 3, std=[1] * 3)
    torch.save({"args": arguments, "state_dict": raw, "state_dict_ema": state}, "last.pth.tar")
    with pytest.warns(TauProbeWarning, match="state_dict_ema is used"):
        backbone = loader.from_name("test_resnet", "last.pth.tar")
    assert backbone.spec.preprocessing.size == (32, 32)
    close(backbone(PIXELS)["logits"], timm_model(FLOATS))
    # Probes that were fitted on the weights beside the average keep them.
    torch.save(raw, "raw.pt")
    weights = loader.from_name("test_resnet", "raw.pt", 32).spec.weights
    earlier = Encoder(replace(backbone.spec, weights=weights), Runtime()).backbone()
    close(earlier(PIXELS)["logits"], timm_model(FLOATS) + 1)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)])
def test_a_module_gives_its_logits_and_what_they_come_from(last, data):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 6), nn.ReLU(), nn.Linear(6, 3), last)
    assert embed(data.test, backbone=model, preprocessing=PLAIN).features.shape == (30, 6)
    found = outputs(model, layer="pre_logits")
    close(found["features"], model[:3](FLOATS))
    close(found["logits"].softmax(1), model[:4](FLOATS).softmax(1))
    close(outputs(model, layer="2")["logits"], found["logits"])
    assert "logits" not in outputs(nn.Conv2d(3, 4, 3))
    with pytest.raises(TauProbeError, match="does not end in a linear layer"):
        outputs(nn.Conv2d(3, 4, 3), layer="pre_logits")
