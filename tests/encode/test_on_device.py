"""Resizing with tensors, on the CPU and on a GPU if there is one."""

import numpy as np
import pytest
import torch
from PIL import Image

from tau_probe import Preprocessing, Probe
from tau_probe.backbones.runtime import Runtime
from tau_probe.encode.on_device import resized
from tau_probe.encode.pipeline import Pipeline

GPU = [
    pytest.mark.device,
    pytest.mark.skipif(not torch.accelerator.is_available(), reason="not run: there is no GPU"),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=GPU)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("mode", ["squash", "area", "shortest"])
def test_resizing_matches_pillows(mode, interpolation, device):
    settings = Preprocessing(32, 32, mode, interpolation, multiple=8)
    for size in ((150, 71), (20, 45)):
        image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8))
        found = resized(image, settings, Runtime(device).torch_device()).cpu().numpy()
        assert np.abs(found.astype(int) - settings(image)).max() <= 1


def test_the_gpus_way_through_the_pipeline_gives_the_same_features(probe, data, monkeypatch):
    expected, start = probe.embed(data.test).features, Pipeline.__init__

    def as_on_a_gpu(self, *arguments):
        start(self, *arguments)
        self._gpu = torch.device("cpu")

    monkeypatch.setattr(Pipeline, "__init__", as_on_a_gpu)
    assert 0 < (probe.embed(data.test).features - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("device", [pytest.param("auto", marks=GPU)])
def test_a_gpu_gives_the_cpus_scores(device, probe_folder, data):
    cpu, gpu = (
        Probe.load(probe_folder, device=each, precision="fp32").score([data.test, data.novel])
        for each in ("cpu", device)
    )
    assert gpu.score == pytest.approx(cpu.score, rel=0.02, abs=0.05)
    assert gpu.label == cpu.label
