"""With `classifier="model"`, a probe's label is the model's."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import own_weights, poor_head, too_few_to_calibrate
from PIL import Image
from samples import clusters, files, rows
from torch import nn

from tau_probe import Preprocessing, Probe, TauProbeError, TauProbeWarning, embed, export
from tau_probe.backbones import loader
from tau_probe.encode.encoder import Encoder
from tau_probe.runtime.settings import Runtime


@poor_head
@too_few_to_calibrate
@pytest.mark.parametrize("through", ["a name", "a probe"])
def test_the_model_sees_its_own_centre_crop(through, timm_model, backbone, probe_folder, data):
    from timm.data import create_transform, resolve_model_data_config

    transform = create_transform(**resolve_model_data_config(timm_model))
    pixels = torch.stack([transform(Image.open(path)) for path in files(data.test)])
    named = backbone if through == "a name" else probe_folder
    options = {"backbone": named, "classifier": "model", "scorer": "msp", "precision": "fp32"}
    Probe.fit(data.train, **options).save("probe")
    found = Probe.load("probe").embed(data.test).extras["logits"]
    torch.testing.assert_close(found, timm_model(pixels), atol=1e-3, rtol=0)
    assert Probe.fit(data.train, resize="pad", **options).info()["resize"] == "pad"


@poor_head
@too_few_to_calibrate
def test_features_of_another_framing_are_refused(backbone, data):
    def fit(made, **options):
        stored = embed(data.train, backbone=backbone, scorer="tau-linear", resize=made)
        return Probe.fit(stored, classifier="model", scorer="msp", **options)

    with pytest.raises(TauProbeError, match="Embed again with `resize='crop'`"):
        fit(None)
    assert fit("crop").info()["resize"] == "crop"
    assert fit(None, resize="squash").info()["resize"] == "squash"


def brightness_model():
    """One logit from one grey channel: red and blue images are darker than green ones."""
    model = nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten(), nn.Linear(4, 1), nn.Sigmoid()).eval()
    model[0].weight.data = torch.rand(4, 1, 8, 8, generator=torch.Generator().manual_seed(0)) / 32
    model[0].bias.data.fill_(-0.46)
    model[2].weight.data.fill_(3)
    model[2].bias.data.zero_()
    return model


def test_one_logit_and_one_channel_everywhere(data):
    model, settings = brightness_model(), Preprocessing(8, 8, mean=0, std=1)
    known = [data.train / "green", data.train / "red"]
    options = {"backbone": model, "preprocessing": settings, "precision": "fp32"}
    probe = Probe.fit(
        [*files(known[0]), *files(known[1])],
        ["green"] * 20 + ["red"] * 20,
        classifier="model",
        scorer="energy",
        calibration=[*files(data.pool / "green"), *files(data.pool / "red")],
        **options,
    )
    assert probe.classes == ["red", "green"]
    probe.save("probe")
    probe = Probe.load("probe", backbone=model)
    attached = probe.attach(model)
    own, found = attached(attached.preprocess(data.test))
    assert found.label == probe.score(data.test).label
    assert found.label == ["green" if p > 0.5 else "red" for p in own[:, 0]]
    assert set(found.label) == {"green", "red"}
    assert export(probe, "p.pt2", check=files(data.test)[::10])["images"] == 3


@pytest.mark.parametrize("classes", [(0, 1, 2), (0, 1)])
def test_probabilities_stored_as_logits(classes):
    known, held, new = (clusters(20, seed, classes) for seed in range(3))
    centres = torch.stack([part.mean(0) for part in known.features.split(20)])

    def scores(stored):
        for name, images in (("known", known), ("held", held), ("new", new)):
            logits = images.features @ (centres - centres.mean(0)).T / 50
            arrays = {"features": images.features, "labels": images.labels}
            np.savez(name, logits=stored(logits), **arrays)
        options = {"classifier": "model", "scorer": "energy", "calibration": "held.npz"}
        Probe.fit("known.npz", **options).save(folder := f"probe-{len(list(Path().iterdir()))}")
        return Probe.load(folder).score("new.npz")

    expected = scores(lambda z: z)
    found = scores(lambda z: z.softmax(1) if len(classes) > 2 else z.softmax(1)[:, 1])
    assert found.label == expected.label == new.labels
    assert found.score == pytest.approx(expected.score, abs=1e-3)
    assert found.confidence == pytest.approx(expected.confidence, abs=1e-3)


@own_weights
def test_a_probe_whose_features_were_a_modules_logits_answers_as_it_did(data):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.Softmax(1))
    spec = loader.from_module(model, preprocessing=Preprocessing(8, 8)).spec
    earlier = loader.from_stored_module(model, replace(spec, layer=None, logits_layer=None))
    encoder = Encoder(earlier.spec, Runtime("cpu", "fp32"), backbone=earlier)
    detector = Probe.fit_features(
        encoder.embed(data.train), scorer="knn", keep_strays=True
    ).detector
    (probe := Probe(encoder, detector)).save("probe")
    assert json.loads(Path("probe/probe.json").read_text())["backbone"]["widths"]["features"] == 5
    again = Probe.load("probe", backbone=model, precision="fp32")
    assert np.array_equal(again.score(data.test).score, probe.score(data.test).score)


def test_a_checkpoint_sets_no_threshold_on_what_it_may_have_trained_on(cli, timm_model, data):
    torch.save(timm_model.state_dict(), "mine.pt")
    fit = ("fit", data.train, "--backbone test_resnet --image-size 32 --checkpoint mine.pt")
    assert "It flags" not in cli(*fit, warns="may have trained.*--not-trained-on").err
    cli("score", data.test, warns="no threshold")
    assert {(row["is_ood"], bool(row["label"])) for row in rows("scores.csv")} == {("", True)}
    assert "tau-probe calibrate" in cli("score --coverage 0.9", data.test, code=1).err
    assert "It flags about 5%" in cli(*fit, "--not-trained-on").err


@own_weights
def test_a_head_for_these_very_classes_gives_its_training_away(data):
    known = [*files(data.train / "green"), *files(data.train / "red")]
    options = {"backbone": brightness_model(), "preprocessing": Preprocessing(8, 8, mean=0, std=1)}
    with pytest.warns(TauProbeWarning, match="may have trained"):
        assert Probe.fit(known, [0] * 20 + [1] * 20, **options).info()["calibration"] == "none"
    assert Probe.fit(known, [0, 1] * 20, **options).info()["calibration"] == "out-of-fold"
