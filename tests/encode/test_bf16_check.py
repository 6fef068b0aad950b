"""`auto` leaves bf16 when images are too alike for it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import files, picture

from tau_probe import Probe, TauProbeWarning, embed
from tau_probe.encode.bf16_check import rounding_beside_gaps
from tau_probe.runtime import settings

pytestmark = pytest.mark.filterwarnings("error:These images are so alike that bf16")


@pytest.fixture(autouse=True)
def _a_cpu_with_bf16(monkeypatch):
    monkeypatch.setattr(settings, "_has_bf16", lambda device: True)


def fixed_views(count, each, seed=0):
    """`count` scenes, each of them `each` times with a little sensor noise."""
    random = np.random.default_rng(seed)
    scenes = [np.asarray(picture("red", random)) for _ in range(count)]
    noisy = (scene + random.normal(0, 2, scene.shape) for scene in scenes for _ in range(each))
    return [Image.fromarray(pixels.clip(0, 255).astype(np.uint8)) for pixels in noisy]


def test_the_measure_by_hand():
    angles = torch.tensor([0.0, 0.2, 0.6])
    moved = angles + torch.tensor([0.02, 0.1, 0.08])
    fine, rough = (torch.stack([a.cos(), a.sin()], dim=1) for a in (angles, moved))
    # Chords are 2 sin(angle / 2). The ratios are near 0.1, 0.5 and 0.2.
    expected = np.sin(0.04) / np.sin(0.2)
    assert rounding_beside_gaps(3 * rough, fine) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("scenes", "each"), [(1, 30), (20, 4)])
def test_alike_images_are_fitted_and_scored_in_fp32(scenes, each, backbone):
    images = fixed_views(scenes, each)
    with pytest.warns(TauProbeWarning, match="runs in fp32"):
        Probe.fit(iter(images), backbone=backbone, device="cpu").save("probe")
    exact = Probe.fit(images, backbone=backbone, precision="fp32", device="cpu")
    loaded = Probe.load("probe", device="cpu")
    assert (loaded.info()["precision"], loaded.info()["images"]) == ("fp32", len(images))
    np.testing.assert_allclose(loaded.score(images).score, exact.score(images).score, rtol=1e-4)
    lent = embed(images, backbone="probe", device="cpu").features
    torch.testing.assert_close(lent, exact.embed(images).features)


def test_varied_images_stay_in_bf16_even_with_copies(backbone):
    random = np.random.default_rng(0)
    Path("train").mkdir()
    for number in range(24):
        Image.new("RGB", (32, 32), tuple(random.integers(256, size=3))).save(f"train/{number}.png")
    for path in files("train"):
        shutil.copy(path, path.with_suffix(".copy.png"))
    Probe.fit("train", backbone=backbone).save("probe")
    assert Probe.load("probe").encoder.runtime.resolved_precision() == "bf16"


def test_a_precision_that_is_asked_for_is_kept(backbone, probe_folder):
    probe = Probe.fit(fixed_views(1, 30), backbone=backbone, precision="bf16")
    assert probe.info()["precision"] == "bf16"
    assert Probe.load(probe_folder, precision="bf16").encoder.runtime.precision == "bf16"
