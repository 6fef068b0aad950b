"""Resizing with tensors, on the CPU and on a GPU if there is one."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image

from tau_probe import Preprocessing
from tau_probe.backbones.runtime import Runtime
from tau_probe.encode.on_device import DeviceResizer


def noise(*size):
    """Black and white, so that a filter overshoots and the order of its passes shows."""
    return Image.fromarray(255 * np.random.default_rng(0).integers(0, 2, (*size, 3), np.uint8))


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.device)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("mode", ["squash", "area", "shortest", "longest"])
def test_resizing_matches_pillows(mode, interpolation, device):
    settings = Preprocessing(32, 36, mode, interpolation, fill=(1, 100, 200), multiple=8)
    resizer = DeviceResizer(settings, Runtime(device).torch_device())
    for height, width in itertools.product((28, 45, 71, 150), (1, 20, 45, 71, 150)):
        image = noise(height, width)
        resized = resizer(image)
        if width >= height and interpolation != "lanczos":
            assert isinstance(resized, torch.Tensor)
        gaps = np.abs(resizer.stack([resized])[0].cpu().numpy().astype(int) - settings(image))
        assert gaps.max() <= 2
        assert gaps.mean() < 0.15


def test_a_full_device_leaves_the_pictures_to_the_host(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    settings, image = Preprocessing(32, 32, "squash"), noise(40, 50)
    resizer = DeviceResizer(settings, torch.device("cpu"))
    earlier = resizer(image)
    monkeypatch.setattr(resizer, "_sent", full)
    stacked = resizer.stack([earlier, resizer(image)])
    assert np.array_equal(stacked, [earlier, settings(image)])
