"""One int8 graph on either runtime."""

import numpy as np
import onnx
import pytest
import torch
from samples import files

from tau_probe import TauProbeError
from tau_probe.backbones import loader
from tau_probe.runtime import int8, int8_openvino


@pytest.fixture(scope="module")
def quantised(backbone, data):
    loaded = loader.from_name(backbone)
    images = [loaded.spec.preprocessing.pixels(path.read_bytes()) for path in files(data.test)]
    return int8.quantise(loaded, images), loaded.spec.preprocessing, torch.tensor(np.stack(images))


@pytest.fixture
def run(quantised, monkeypatch):
    def features(engine, graph=quantised[0]):
        monkeypatch.setenv("TAU_PROBE_ENGINE", engine)
        return int8.Int8Runner(graph, quantised[1])(quantised[2])["features"]

    return features


def test_openvino_rounds_as_onnx_runtime_does(run, monkeypatch):
    expected, usual, calls = run("onnxruntime"), int8_openvino.openvino, []

    def counted(*settings):
        session = usual(*settings)
        return lambda image: calls.append(1) or session(image)

    monkeypatch.setattr(int8_openvino, "openvino", counted)
    gaps = (run("openvino") - expected).norm(dim=1) / expected.norm(dim=1)
    assert len(calls) > len(expected)
    assert gaps.median() < 1e-5  # In a network this small, most images have no chance rounding.


@pytest.mark.parametrize("fault", ["skips roundings", "gives other values", "fails"])
def test_a_faulty_openvino_is_not_used(fault, run, monkeypatch):
    usual = int8_openvino.openvino

    def faulty(graph, names, *settings):
        session = usual(b"rubbish" if fault == "fails" else graph, names, *settings)
        scale = 2 if "layers" in names else 1
        return lambda image: {name: scale * value for name, value in session(image).items()}

    if fault == "skips roundings":
        monkeypatch.setattr(int8_openvino, "_with_every_rounding", lambda graph: graph)
    else:
        monkeypatch.setattr(int8_openvino, "openvino", faulty)
    assert torch.equal(run("openvino"), run("onnxruntime"))


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_graph_cannot_read_outside_files(engine, run, quantised):
    model = onnx.load_from_string(quantised[0])
    onnx.save(model, "g.onnx", save_as_external_data=True, location="private.bin")
    with open("g.onnx", "rb") as file, pytest.raises(TauProbeError, match="does not load"):
        run(engine, file.read())
