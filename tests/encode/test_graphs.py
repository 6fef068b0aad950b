"""The CPU's faster runtimes, and the graph that they share."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tau_probe.backbones import loading
from tau_probe.backbones.runtime import Runtime, TorchRunner
from tau_probe.encode import cache, graphs
from tau_probe.encode.encoder import Encoder

PIXELS = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture(scope="module")
def built(backbone, tmp_path_factory):
    loaded, folder = loading.from_name(backbone), tmp_path_factory.mktemp("graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "WEIGHTS_THAT_REPAY", (0, 1e9))
        encoder = Encoder(loaded.spec, Runtime("cpu", "fp32"), folder, backbone=loaded)
        for images, count in ((graphs.IMAGES_THAT_REPAY - 1, 0), (graphs.IMAGES_THAT_REPAY, 1)):
            encoder.expect(images)
            encoder.runner()(PIXELS)
            assert len(list(folder.glob("*/model.onnx"))) == count
    return loaded, folder


def run(built, precision="fp32", pixels=PIXELS, wanted=None):
    return Encoder(built[0].spec, Runtime("cpu", precision), "kept").runner()(pixels, wanted)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_kept_graph_gives_torchs_answers_without_loading_the_backbone(engine, built, monkeypatch):
    shutil.copytree(built[1], "kept")
    monkeypatch.setenv("TAU_PROBE_ENGINE", engine)
    monkeypatch.setattr(loading, "from_spec", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for pixels in (PIXELS, PIXELS[:1]):
        torch.testing.assert_close(
            run(built, pixels=pixels), built[0](pixels), atol=1e-4, rtol=1e-3
        )
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert not [name for name in sys.modules if "openvino" in name and "telemetry" in name]


@pytest.mark.parametrize("damage", ["unreadable", "other weights"])
def test_a_damaged_graph_is_not_used(damage, built):
    graph = next(Path(shutil.copytree(built[1], "kept")).glob("*/model.onnx"))
    bias = built[0].network.model.fc.bias.numpy()
    changed = graph.read_bytes().replace(bias.tobytes(), (bias + 1).tobytes())
    assert changed != graph.read_bytes()
    graph.write_bytes(b"rubbish" if damage == "unreadable" else changed)
    expected = TorchRunner(built[0], Runtime("cpu", "fp32"))(PIXELS)
    torch.testing.assert_close(run(built), expected, atol=0, rtol=0)


def test_patches_and_other_sizes_go_to_torch(built):
    shutil.copytree(built[1], "kept")
    assert run(built, wanted={"patches"})["patches"].ndim == 4
    assert len(run(built, pixels=PIXELS.repeat(1, 2, 1, 1))["features"]) == 3
    assert [file.description for file in cache.describe(Path("kept"))] == ["a backbone's graph"]
    cache.clear(Path("kept"))
    assert not list(Path("kept").iterdir())
