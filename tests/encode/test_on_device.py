"""Resizing with tensors, on the CPU and on a GPU if there is one."""

import numpy as np
import pytest
import torch
from PIL import Image

from tau_probe import Preprocessing
from tau_probe.backbones.runtime import Runtime
from tau_probe.encode.on_device import DeviceResizer


def noise(*size):
    return Image.fromarray(np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8))


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.device)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("mode", ["squash", "area", "shortest", "longest"])
def test_resizing_matches_pillows(mode, interpolation, device):
    settings = Preprocessing(32, 36, mode, interpolation, fill=(1, 100, 200), multiple=8)
    resizer = DeviceResizer(settings, Runtime(device).torch_device())
    for image in (noise(150, 71), noise(20, 45)):
        resized = resizer(image)
        assert isinstance(resized, torch.Tensor) == (interpolation != "lanczos")
        found = resizer.stack([resized])[0].cpu().numpy()
        assert np.abs(found.astype(int) - settings(image)).max() <= 1


def test_a_full_device_leaves_the_pictures_to_the_host(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    settings, image = Preprocessing(32, 32, "squash"), noise(50, 40)
    resizer = DeviceResizer(settings, torch.device("cpu"))
    earlier = resizer(image)
    monkeypatch.setattr(resizer, "_sent", full)
    stacked = resizer.stack([earlier, resizer(image)])
    assert np.array_equal(stacked, [earlier, settings(image)])
