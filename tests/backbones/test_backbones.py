"""Each library's features against that library's own, on small saved models."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from expected import own_weights, too_few_to_calibrate
from PIL import Image
from safetensors.torch import save_file, save_model
from samples import files
from torch import nn

from tau_probe import Preprocessing, Probe, TauProbeError, TauProbeWarning, embed
from tau_probe.backbones.adapters.timm import _resolve_name
from tau_probe.runtime.torch_runner import TorchRunner


def assert_close(found, expected):
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_timm(timm_model, backbone, data):
    from timm.data import create_transform, resolve_model_data_config

    transform = create_transform(**resolve_model_data_config(timm_model))
    pixels = torch.stack([transform(Image.open(path)) for path in files(data.test)])
    found = embed(
        data.test, backbone=backbone, scorer="tau-linear", precision="fp32", resize="crop"
    )
    assert_close(
        found.features,
        timm_model.forward_head(timm_model.forward_features(pixels), pre_logits=True),
    )
    assert_close(found.extras["logits"], timm_model(pixels))


def test_bf16_and_batch_size_barely_move_scores(probe_folder, probe, data):
    expected = probe.score([data.test, data.novel])
    single = Probe.load(probe_folder, precision="fp32", batch_size=1).score([data.test, data.novel])
    assert single.score == pytest.approx(expected.score, rel=1e-3, abs=1e-2)
    rough = Probe.load(probe_folder, precision="bf16").score([data.test, data.novel])
    assert not np.array_equal(rough.score, expected.score)
    assert np.corrcoef(rough.score, expected.score)[0, 1] > 0.99


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    import open_clip

    folder = tmp_path_factory.mktemp("clip")
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {
            "image_size": 32,
            "patch_size": 8,
            "layers": 3,
            "width": 32,
            "head_width": 16,
        },
        "text_cfg": {
            "context_length": 16,
            "vocab_size": 49408,
            "width": 16,
            "heads": 2,
            "layers": 1,
        },
    }
    stored = {"model_cfg": config, "preprocess_cfg": {"mean": [0.3] * 3, "std": [0.2] * 3}}
    (folder / "open_clip_config.json").write_text(json.dumps(stored))
    torch.manual_seed(0)
    save_model(open_clip.CLIP(**config), str(folder / "open_clip_model.safetensors"))
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    return f"local-dir:{folder}", model.eval().requires_grad_(False), transform


@too_few_to_calibrate
def test_open_clip_and_class_names_alone(clip, data):
    import open_clip

    name, model, transform = clip
    images = model.encode_image(torch.stack([transform(Image.open(p)) for p in files(data.test)]))
    probe = Probe.fit(classes=["red", "blue"], backbone=f"open_clip:{name}", precision="fp32")
    assert_close(probe.embed(data.test).features, images)
    tokens = open_clip.get_tokenizer(name)(["a photo of a red.", "a photo of a blue."])
    cosines = nn.functional.normalize(images) @ model.encode_text(tokens, normalize=True).T
    found = probe.score(data.test)
    assert found.score == pytest.approx(-cosines.log_softmax(1).amax(1).numpy(), abs=2e-3)
    assert np.isnan(found.p_value).all()


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = transformers.Dinov2Model(
        transformers.Dinov2Config(image_size=32, patch_size=8, **sizes)
    )
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, model.eval(), processor


def test_transformers(vit, data):
    folder, model, processor = vit
    inputs = processor([Image.open(path) for path in files(data.test)], return_tensors="pt")
    found = embed(data.test, backbone=f"transformers:{folder}", precision="fp32", resize="crop")
    assert_close(found.features, model(**inputs).pooler_output)


@own_weights
def test_an_int8_transformer_scores_each_image_alone(vit, data):
    probe = Probe.fit(data.train, backbone=f"transformers:{vit[0]}", precision="int8")
    floats = embed(data.test, backbone=f"transformers:{vit[0]}", precision="fp32").features
    together = probe.embed(data.test).features
    assert 0 < (together - floats).norm() < 0.1 * floats.norm()
    assert torch.equal(probe.embed(files(data.test)[3]).features[0], together[3])
    assert b"IsNaN" not in probe.encoder.graph


@own_weights
@pytest.mark.parametrize("library", ["timm", "open_clip", "transformers"])
def test_a_bundle_needs_no_other_file(library, backbone, clip, vit, data):
    source = {"timm": backbone, "open_clip": clip[0], "transformers": str(vit[0])}[library]
    shutil.copytree(source.removeprefix("local-dir:"), "weights")
    probe = Probe.fit(data.train, backbone=f"{library}:local-dir:weights")
    probe.save("probe", bundle=True)
    shutil.rmtree("weights")
    assert Probe.load("probe").score(data.test).score == pytest.approx(
        probe.score(data.test).score, abs=1e-3
    )


@own_weights
def test_a_module_is_left_as_it_was_and_must_be_given_again(data):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU()).train()
    probe = Probe.fit(data.train, backbone=module, preprocessing=Preprocessing(32, 32))
    probe.save("probe")
    assert module.training
    assert module[1].num_batches_tracked == 0
    again = Probe.load("probe", backbone=module).score(data.test)
    assert np.array_equal(again.score, probe.score(data.test).score)
    with pytest.raises(TauProbeError, match="backbone=module"):
        Probe.load("probe").score(data.test)
    module[0].weight.data += 0.01
    with pytest.raises(TauProbeError, match="other weights"):
        Probe.load("probe", backbone=module)


@pytest.fixture(scope="module")
def resnet50():
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50().eval()
    model.fc = nn.Identity()
    return model


@pytest.mark.parametrize("framework", ["solo-learn", "lightly"])
def test_self_supervised_checkpoints(framework, resnet50, data):
    trunk = (
        resnet50 if framework == "solo-learn" else nn.Sequential(*list(resnet50.children())[:-1])
    )
    state = {f"backbone.{key}": value for key, value in trunk.state_dict().items()}
    slow = "momentum_backbone" if framework == "solo-learn" else "backbone_momentum"
    state |= {f"{slow}.{key}": 0 * value for key, value in trunk.state_dict().items()}
    torch.save(
        {"state_dict": state | {"projector.0.weight": torch.ones(2, 2)}, "epoch": 3}, "a.ckpt"
    )
    options = {
        "backbone": "resnet50",
        "checkpoint": "a.ckpt",
        "image_size": 32,
        "precision": "fp32",
    }
    with pytest.warns(TauProbeWarning, match=rf"{slow}.* state_dict\.backbone is used"):
        found = embed(files(data.test)[:2], **options)
    preprocessing = Preprocessing(**found.backbone["preprocessing"])
    own = embed(
        files(data.test)[:2], backbone=resnet50, preprocessing=preprocessing, precision="fp32"
    )
    assert_close(found.features, own.features)


@own_weights
@too_few_to_calibrate
def test_a_checkpoint_must_match_and_stay_the_same(timm_model, data):
    state = copy.deepcopy(timm_model.state_dict())
    save_file(state, "own.safetensors")
    options = {"backbone": "test_resnet", "checkpoint": "own.safetensors", "image_size": 32}
    Probe.fit(data.train, **options).save("probe")
    save_file({k: v for k, v in state.items() if k != "bn1.weight"}, "own.safetensors")
    with pytest.raises(TauProbeError, match="has changed"):
        Probe.load("probe").score(data.test)
    with pytest.raises(TauProbeError, match=r"missing: bn1\.weight"):
        Probe.fit(data.train, **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5O", "Did you mean resnet50"),
        ("resnet50.nothing", "timm has no weights"),
        ("open_clip:ViT-B-32", "Name the weights"),
        ("local-dir:absent", "is missing"),
    ],
)
def test_a_wrong_name_never_gives_random_weights(name, message, data):
    with pytest.raises(TauProbeError, match=message):
        embed(data.test, backbone=name)


def test_openai_weights_get_quickgelu_in_timm():
    resolved = _resolve_name("vit_base_patch32_clip_224.openai", need_weights=True)
    assert resolved == "vit_base_patch32_clip_quickgelu_224.openai"


def test_running_out_of_memory_halves_the_batch(probe_folder, probe, data, monkeypatch):
    expected, forward, sizes = probe.score(data.test).score, TorchRunner._forward, []

    def small_memory(self, pixels, wanted):
        sizes.append(len(pixels))
        if len(pixels) > 8:
            raise torch.OutOfMemoryError
        return forward(self, pixels, wanted)

    monkeypatch.setattr(TorchRunner, "_forward", small_memory)
    found = Probe.load(probe_folder, precision="fp32").score(data.test).score
    assert sizes[:3] == [30, 15, 7]
    assert found == pytest.approx(expected, abs=1e-2)
