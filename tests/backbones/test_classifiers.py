"""A classifier is recognised by what it computes, and sees images as it was trained to."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import files
from torch import nn

from tau_probe import Embeddings, Preprocessing, TauProbeError, embed
from tau_probe.backbones import loader
from tau_probe.backbones.transforms import restated
from tau_probe.detect.model_classes import as_logits, output_kind
from tau_probe.encode.encoder import Encoder
from tau_probe.runtime.settings import Runtime
from tau_probe.runtime.torch_runner import TorchRunner

PLAIN = Preprocessing(8, 8, mean=0, std=1)
PIXELS = torch.randint(256, (3, 8, 8, 3), generator=torch.Generator().manual_seed(0)).byte()
FLOATS = PIXELS.permute(0, 3, 1, 2) / 255


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def network(outputs, ending):
    head = nn.Sequential(nn.Dropout(), nn.Linear(6, outputs))
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 6), nn.Tanh(), head, ending).eval()


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [
        (3, nn.Identity()),
        (3, nn.Softmax(1)),
        (3, nn.LogSoftmax(1)),
        (3, nn.Sigmoid()),
        (3, Call(lambda z: (z / 2).softmax(1))),
        (3, Call(lambda z: z / 2)),
        (3, Call(lambda z: {"logits": z.softmax(1)})),
        (1, nn.Identity()),
        (1, nn.Sigmoid()),
        (1, Call(lambda z: z.squeeze().sigmoid())),
    ],
)
def test_the_last_linear_layer_gives_the_logits_and_its_input_the_features(outputs, ending):
    model = network(outputs, ending)
    backbone = loader.from_module(model, preprocessing=PLAIN)
    for each in (backbone, loader.from_stored_module(model, backbone.spec)):
        close(each(PIXELS)["features"], model[:3](FLOATS))
        close(each(PIXELS)["logits"], model[:4](FLOATS))
        close(each(PIXELS[:1])["logits"], model[:4](FLOATS[:1]))


@pytest.mark.parametrize("ending", [nn.ReLU(inplace=True), Call(nn.functional.normalize)])
def test_a_module_that_ends_in_an_embedding_gives_it(ending):
    model = network(12, ending)
    close(loader.from_module(model, preprocessing=PLAIN)(PIXELS)["features"], model(FLOATS))


def test_a_timm_module_whose_head_ends_in_a_sigmoid():
    import timm

    model = timm.create_model("test_resnet").eval()
    model.fc = nn.Sequential(nn.Linear(96, 1), nn.Sigmoid())
    close(loader.from_module(model, preprocessing=PLAIN)(PIXELS)["logits"], model(FLOATS).logit())


def test_a_timm_module_with_a_new_head_is_bundled_whole_or_not_at_all():
    import timm

    model = timm.create_model("test_resnet").eval()
    model.fc = nn.Linear(96, 3)
    backbone = loader.from_module(model, preprocessing=PLAIN)
    backbone.network.save(Path("bundle"))
    close(loader.from_spec(backbone.spec, Path("bundle"))(PIXELS)["logits"], model(FLOATS))
    model.fc = nn.Sequential(nn.Dropout(), model.fc)
    with pytest.raises(TauProbeError, match="cannot be bundled"):
        loader.from_module(model, preprocessing=PLAIN).network.save(Path("nested"))


def test_a_stored_probes_module_is_read_as_it_was():
    model = network(3, nn.Softmax(1))
    spec = loader.from_module(model, preprocessing=PLAIN).spec
    before = loader.from_stored_module(model, replace(spec, layer=None, logits_layer=None))
    close(before(PIXELS)["features"], model(FLOATS))
    close(before(PIXELS)["logits"], model(FLOATS).log())
    # Neither the cache nor stored embeddings may mix the two kinds of logits.
    assert replace(spec, logits_layer=None).fingerprint != spec.fingerprint
    assert replace(spec, logits_layer=None).differs_from(spec)


@pytest.mark.parametrize("first", [nn.Conv2d(1, 64, 8), Call(lambda x: x.reshape(-1, 64))])
@pytest.mark.parametrize("names_grey", [False, True])
def test_one_input_channel(first, names_grey, data):
    from torchvision import transforms

    model = nn.Sequential(first, nn.Flatten(), nn.Linear(64, 3))
    steps = [transforms.Resize((8, 8)), transforms.ToTensor(), transforms.Normalize(0.3, 0.5)]
    transform = transforms.Compose([transforms.Grayscale()] * names_grey + steps)
    backbone = loader.from_module(model, preprocessing=restated(transform))
    found = Encoder(backbone.spec, Runtime("cpu", "fp32"), backbone=backbone).embed(data.test)
    greys = torch.stack([transform(Image.open(path).convert("L")) for path in files(data.test)])
    torch.testing.assert_close(found.extras["logits"], model(greys), atol=0.01, rtol=0)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_cnn_that_flattens_with_view(channels):
    flatten = Call(lambda maps: maps.view(-1, 144))
    model = nn.Sequential(nn.Conv2d(channels, 4, 3), flatten, nn.Linear(144, 3))
    backbone = loader.from_module(model, preprocessing=PLAIN)
    found = TorchRunner(backbone, torch.device("cpu"), "fp32")(PIXELS)
    close(found["logits"], model(backbone.preprocessing.normalised(FLOATS.contiguous())))


@pytest.mark.parametrize("family", ["MobileViT, in BGR", "a ViT of one channel"])
def test_transformers_channels(family, data):
    import transformers

    if family.startswith("MobileViT"):
        widths = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3}
        model = transformers.MobileViTModel(transformers.MobileViTConfig(**widths))
        sizes = {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}
        processor, mode = transformers.MobileViTImageProcessor(**sizes), "RGB"
    else:
        widths = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.ViTModel(
            transformers.ViTConfig(image_size=32, num_channels=1, **widths)
        )
        sizes = {"size": {"height": 32, "width": 32}, "image_mean": [0.4], "image_std": [0.3]}
        processor, mode = transformers.ViTImageProcessor(**sizes), "L"
    model.eval().save_pretrained("model")
    processor.save_pretrained("model")
    images = files(data.test)[::10]
    inputs = processor([Image.open(path).convert(mode) for path in images], return_tensors="pt")
    expected = model(**inputs).pooler_output
    resize = "crop" if mode == "RGB" else None
    found = embed(images, backbone="transformers:model", precision="fp32", resize=resize)
    assert (found.features - expected).norm() < 0.03 * (expected - expected.mean(0)).norm()


def test_channels_are_checked():
    with pytest.raises(TauProbeError, match="rgb, bgr or grey"):
        Preprocessing(channels="cmyk")


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        ("logits", lambda z: z),
        ("softmax", lambda z: z.softmax(1)),
        ("log-softmax", lambda z: z.log_softmax(1)),
        ("sigmoid", lambda z: z.sigmoid()),
    ],
)
def test_what_stored_logits_hold_is_recognised_and_undone(kind, stored):
    logits = torch.randn(20, 4)
    logits -= logits.mean(1, keepdim=True)
    images = Embeddings(np.eye(20), extras={"logits": stored(logits).half()})
    assert output_kind(images) == kind
    torch.testing.assert_close(as_logits(images.extras["logits"], kind), logits, atol=0.02, rtol=0)
