"""The int8 graph, which always runs on ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from samples import files

from tau_probe import TauProbeError
from tau_probe.backbones import loader
from tau_probe.runtime import int8


@pytest.fixture(scope="module")
def quantised(backbone, data):
    loaded = loader.from_name(backbone)
    images = [loaded.spec.preprocessing.pixels(path.read_bytes()) for path in files(data.test)]
    return int8.quantise(loaded, images), np.stack(images)


@pytest.mark.parametrize("engine", ["", "openvino", "torch"])
def test_it_gives_onnx_runtimes_values_whichever_engine_is_named(engine, quantised, monkeypatch):
    graph, images = quantised
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    expected = [session.run(["features"], {"image": image[None]})[0][0] for image in images]
    monkeypatch.setenv("TAU_PROBE_ENGINE", engine)
    assert np.array_equal(int8.Int8Runner(graph)(torch.tensor(images))["features"], expected)


def test_a_graph_cannot_read_outside_files(quantised):
    graph, images = quantised
    model = onnx.load_from_string(graph)
    onnx.save(model, "g.onnx", save_as_external_data=True, location="private.bin")
    with pytest.raises(TauProbeError, match="ONNX Runtime cannot run"):
        int8.Int8Runner(Path("g.onnx").read_bytes())(torch.tensor(images))
