"""--resize: what part of a picture a probe sees."""

import numpy as np
import pytest
import torch
from expected import own_weights
from PIL import Image
from samples import picture
from torch import nn

from tau_probe import Preprocessing, Probe, TauProbeError, embed
from tau_probe.jobs.export_resize import Resize

STRIP = picture("blue", np.random.default_rng(0), (400, 40))


def marked(box):
    image = STRIP.copy()
    image.paste("red", box)
    return image


def settings_of(probe):
    return probe.encoder.spec.preprocessing


@own_weights
@pytest.mark.parametrize(("resize", "seen"), [(None, True), ("pad", True), ("crop", False)])
def test_a_mark_at_the_end_of_a_strip(resize, seen, data, backbone):
    Probe.fit(data.train, backbone=backbone, resize=resize, precision="fp32").save("probe")
    probe = Probe.load("probe", backbone=backbone, precision="fp32")
    assert settings_of(probe).framing == (resize or "squash")
    clean, *ends = probe.score([STRIP, marked((0, 0, 40, 40)), marked((360, 0, 400, 40))]).score
    assert [abs(score - clean) > 1e-3 for score in ends] == [seen, seen]


@own_weights
def test_a_users_preprocessing_is_respected(data):
    own, module = Preprocessing(24, 32), nn.Conv2d(3, 4, 3)
    assert settings_of(Probe.fit(data.train, backbone=module, preprocessing=own)) == own
    padded = Probe.fit(data.train, backbone=module, preprocessing=own, resize="pad")
    assert settings_of(padded) == Preprocessing(24, 24, "longest")
    with pytest.raises(TauProbeError, match="squash, pad or crop"):
        Probe.fit(data.train, backbone=module, resize="stretch")


@own_weights
def test_features_of_another_resize_are_refused(cli, probe, data, backbone):
    cli("embed --resize crop --out f.npz --backbone", backbone, data.train)
    with pytest.raises(TauProbeError, match=r"resize='crop'.*resize='squash'"):
        probe.score("f.npz")
    for options in ({}, {"backbone": backbone}):
        assert settings_of(Probe.fit("f.npz", **options)).framing == "crop"
    with pytest.raises(TauProbeError, match="other bands"):
        probe.score(embed(data.test, backbone=backbone, bands=[3, 2, 1]))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((100, 100), (112, 112)),
        ((100, 400), (56, 224)),
        ((163, 100), (140, 84)),
        ((2, 900), (28, 448)),
    ],
)
def test_area_keeps_the_shape(shape, expected):
    settings = Preprocessing(112, 112, "area", multiple=14)
    pixels = np.array(picture("red", np.random.default_rng(0), shape[::-1]))
    found = settings(Image.fromarray(pixels))
    assert found.shape == (*expected, 3)
    traced = Resize(settings)(torch.from_numpy(pixels)[None])[0].numpy()
    assert np.abs(traced - found).max() <= 1
