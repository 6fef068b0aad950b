import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from expected import own_weights, too_few_to_calibrate, unreliable_tau
from PIL import Image
from samples import TINY, files, rows

from tau_probe import Preprocessing, Probe, TauProbeError, export, train
from tau_probe.detect.scorers import SCORERS
from tau_probe.jobs import export_resize

POOLED = [name for name, kind in SCORERS.items() if not kind.locates]


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
def test_resizing_is_pillows(mode, interpolation):
    preprocessing = Preprocessing(32, 37, mode, interpolation, fill=(9, 99, 199))
    for shape in ((100, 163), (21, 13), (37, 37), (3, 300)):
        pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        found = export_resize.Resize(preprocessing)(torch.from_numpy(pixels)[None])[0].numpy()
        error = np.abs(found - preprocessing(Image.fromarray(pixels)))
        assert np.mean(error > 0) < 0.05 if interpolation == "nearest" else error.max() <= 2


def test_onnx_takes_any_batch_and_size(cli, probe_folder, probe, data):
    cli("export --out p.onnx --probe", probe_folder)
    session = onnxruntime.InferenceSession("p.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert [o.name for o in session.get_outputs()] == [
        "score",
        "p_value",
        "is_ood",
        "label",
        "confidence",
    ]
    for paths, size in ((files(data.test)[::4], (90, 131)), (files(data.novel)[:1], (48, 40))):
        batch = np.stack([np.asarray(Image.open(path).resize(size)) for path in paths])
        score, p_value, is_ood, label, _ = session.run(None, {"image": batch})
        expected = probe.score(batch)
        assert score == pytest.approx(expected.score, rel=0.01, abs=0.05)
        assert p_value == pytest.approx(expected.p_value, abs=0.02)
        assert list(is_ood) == list(expected.is_ood)
        assert [classes[index] for index in label] == expected.label
    assert sys.prefix.encode() not in Path("p.onnx").read_bytes()


@pytest.fixture(scope="module")
def one_layer():
    torch.manual_seed(0)
    return {
        "backbone": torch.nn.Sequential(torch.nn.Conv2d(3, 32, 4, 4), torch.nn.ReLU()),
        "image_size": 16,
    }


@own_weights
@unreliable_tau
@pytest.mark.parametrize("scorer", POOLED)
def test_every_scorer_exports(scorer, one_layer, data, monkeypatch):
    monkeypatch.setattr("tau_probe.detect.scorers.tau_linear._STEPS", 20)
    probe = Probe.fit(data.train, scorer=scorer, **one_layer)
    assert export(probe, "p.onnx", check=files(data.test)[::5])["largest_difference"] < 0.1


@too_few_to_calibrate
def test_a_torch_program_runs_without_this_package(data):
    probe = train(data.pool, objective="tau-simclr", withhold=0, **TINY)
    export(probe, "p.pt2")
    script = """
import sys, torch
sys.modules["tau_probe"] = None
found = torch.export.load("p.pt2").module()(torch.full((1, 50, 70, 3), 90, dtype=torch.uint8))
print(*(float(found[name]) for name in ("score", "p_value", "label")))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert float(printed[0]) == pytest.approx(
        probe.score(np.full((50, 70, 3), 90, np.uint8)).score[0], abs=1e-4
    )
    assert printed[1:] == ["nan", "-1.0"]


@own_weights
def test_a_graph_that_disagrees_is_not_written(one_layer, data, monkeypatch):
    monkeypatch.setattr(export_resize, "_to_levels", lambda values: 0.9 * values)
    with pytest.raises(TauProbeError, match="differ from the probe's"):
        export(Probe.fit(data.train, **one_layer), "p.pt2")
    assert not list(Path().iterdir())


@own_weights
def test_int8_stores_its_graph(cli, data, backbone, probe_folder):
    cli("fit", data.train, f"--backbone {backbone} --precision int8")
    cli("score", data.test, data.novel)
    table = rows("scores.csv")
    assert [row["label"] for row in table[:30]] == [path.parent.name for path in files(data.test)]
    assert {row["is_ood"] for row in table[30:]} == {"true"}
    assert "another precision" in cli("score --precision fp32", data.test, code=1).err
    assert (
        "fit with --precision int8"
        in cli("score --precision int8 --probe", probe_folder, data.test, code=1).err
    )
