"""The CPU's faster runtimes, and the graph that they share."""

import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import onnx
import pytest
import torch

from tau_probe import TauProbeError, TauProbeWarning
from tau_probe.backbones import loader
from tau_probe.encode import cache
from tau_probe.encode.encoder import Encoder
from tau_probe.runtime import engines, kept_graph
from tau_probe.runtime.graph_runner import GraphRunner
from tau_probe.runtime.onnx_graph import graph_of, tracing
from tau_probe.runtime.settings import Runtime
from tau_probe.runtime.torch_runner import TorchRunner

PIXELS = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture(scope="module")
def built(backbone, tmp_path_factory):
    loaded, folder = loader.from_name(backbone), tmp_path_factory.mktemp("graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kept_graph, "MIN_WEIGHTS", 0)
        Encoder(loaded.spec, Runtime("cpu", "fp32"), folder, backbone=loaded).build_graph()
    return loaded, folder


def encoder(built, precision="fp32"):
    return Encoder(built[0].spec, Runtime("cpu", precision), "kept")


def run(built, precision="fp32", pixels=PIXELS, wanted=None):
    return encoder(built, precision).runner()(pixels, wanted)


def on_torch(built):
    return TorchRunner(built[0], torch.device("cpu"), "fp32")(PIXELS)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_kept_graph_gives_torchs_answers_without_loading_the_backbone(engine, built, monkeypatch):
    shutil.copytree(built[1], "kept")
    monkeypatch.setenv("TAU_PROBE_ENGINE", engine)
    monkeypatch.setattr(loader, "from_spec", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    encoder(built).warm_up()
    for pixels in (PIXELS, PIXELS[:1]):
        torch.testing.assert_close(
            run(built, pixels=pixels), built[0](pixels), atol=1e-4, rtol=1e-3
        )
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert not [name for name in sys.modules if "openvino" in name and "telemetry" in name]


@pytest.mark.parametrize("writable", [True, False])
def test_openvino_keeps_its_compiled_model_only_where_it_may_write(writable, built, monkeypatch):
    shutil.copytree(built[1], "kept")
    monkeypatch.setattr(os, "access", lambda path, mode: writable)  # Root may write anywhere.
    monkeypatch.setattr(loader, "from_spec", None)
    found, expected = run(built, "bf16")["features"], built[0](PIXELS)["features"]
    assert (found - expected).norm() < 0.1 * expected.norm()
    assert bool(list(Path("kept").glob("*/bf16/*"))) == writable


@pytest.mark.parametrize("damage", ["unreadable", "other weights", "a missing file"])
def test_a_damaged_graph_is_not_used(damage, built):
    graph = next(Path(shutil.copytree(built[1], "kept")).glob("*/model.onnx"))
    bias = built[0].network.model.fc.bias.numpy()
    changed = graph.read_bytes().replace(bias.tobytes(), (bias + 1).tobytes())
    assert changed != graph.read_bytes()
    if damage == "a missing file":
        graph.with_name("expected.safetensors").unlink()
    else:
        graph.write_bytes(b"rubbish" if damage == "unreadable" else changed)
    with pytest.warns(TauProbeWarning, match="is damaged"):
        found = run(built)
    torch.testing.assert_close(found, on_torch(built), atol=0, rtol=0)


def test_a_warm_up_replaces_a_damaged_graph(built, small_graphs, ran):
    next(Path(shutil.copytree(built[1], "kept")).glob("*/model.onnx")).write_bytes(b"rubbish")
    encoder(built).warm_up()
    assert ran == {"graph": 2, "torch": 0}


def test_a_graph_that_is_evicted_while_in_use_gives_way_to_torch(built, monkeypatch):
    shutil.copytree(built[1], "kept")
    monkeypatch.setenv("TAU_PROBE_ENGINE", "openvino")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    runner = encoder(built).warm_up().runner()
    cache.clear(Path("kept"))
    with pytest.warns(TauProbeWarning, match="deleted from the cache"):
        found = runner(PIXELS)  # A batch needs another session than the warm-up's one image.
    torch.testing.assert_close(found, on_torch(built), atol=0, rtol=0)


def test_an_engine_that_disagrees_with_torch_is_not_used(built, monkeypatch):
    usual = engines.onnx_runtime_session

    def inexact(*settings):
        session = usual(*settings)
        return lambda image: (outputs := session(image)) | {"layers": 1.01 * outputs["layers"]}

    shutil.copytree(built[1], "kept")
    monkeypatch.setattr(engines, "onnx_runtime_session", inexact)
    with pytest.warns(TauProbeWarning, match="ONNX Runtime gives other outputs"):
        found = run(built)
    torch.testing.assert_close(found, on_torch(built), atol=0, rtol=0)


@pytest.mark.parametrize("when", ["opening", "running"])
def test_an_engines_error_stops_the_run_and_names_the_way_out(when, built, monkeypatch):
    def fail(*_):
        raise RuntimeError("no kernel")

    shutil.copytree(built[1], "kept")
    monkeypatch.setattr(engines, "openvino_session", fail if when == "opening" else lambda *_: fail)
    with pytest.raises(TauProbeError, match=r"OpenVINO.*no kernel.*TAU_PROBE_ENGINE=torch"):
        run(built, "bf16")


def test_patches_and_other_sizes_go_to_torch(built):
    shutil.copytree(built[1], "kept")
    assert run(built, wanted={"patches"})["patches"].ndim == 4
    assert len(run(built, pixels=PIXELS.repeat(1, 2, 1, 1))["features"]) == 3
    assert [file.description for file in cache.describe(Path("kept"))] == ["a backbone's graph"]
    cache.clear(Path("kept"))
    assert not list(Path("kept").iterdir())


def test_a_free_core_takes_up_the_next_batch(built, data, monkeypatch):
    """Batches are of 2, and the first image waits for the third, which a barrier would hold up."""
    third_began, calls, waits = threading.Event(), itertools.count(), []
    usual = engines.onnx_runtime_session

    def watched(*settings):
        session = usual(*settings)

        def run(image):
            number = next(calls) - 2  # Opening the graph checks it on two images.
            if number == 0:
                waits.append(third_began.wait(10))
            elif number == 2:
                third_began.set()
            return session(image)

        return run

    shutil.copytree(built[1], "kept")
    monkeypatch.setenv("TAU_PROBE_ENGINE", "onnxruntime")
    monkeypatch.setattr(engines, "onnx_runtime_session", watched)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found = Encoder(built[0].spec, Runtime("cpu", "fp32", 2), "kept").embed(data.test)
    assert waits == [True]
    monkeypatch.setenv("TAU_PROBE_ENGINE", "torch")
    expected = Encoder(built[0].spec, Runtime("cpu", "fp32"), backbone=built[0]).embed(data.test)
    assert found.paths == expected.paths
    torch.testing.assert_close(found.outputs, expected.outputs, atol=1e-4, rtol=1e-3)


def test_a_forked_worker_gets_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    runner = GraphRunner(
        engines.ONNX_RUNTIME, lambda *_: lambda image: {"features": image[:, 0, 0]}, ""
    )
    for _ in range(3):  # Until the pool holds idle threads, which a child would wait for.
        runner(PIXELS)
    child = multiprocessing.get_context("fork").Process(target=runner, args=[PIXELS], daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0


FORKING_SERVER = """
import json, os, signal, sys, torch
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.encode.encoder import Encoder
from tau_probe.runtime.settings import Runtime

spec, pixels = BackboneSpec.from_json(json.loads(sys.argv[1])), torch.ones(2, 32, 32, 3).byte()
runners = [Encoder(spec, Runtime("cpu", each), "kept").runner() for each in ("fp32", "bf16")]

def answers():
    found = [run(pixels[:count])["features"] for run in runners for count in (1, 2)]
    return torch.cat(found), torch.ones(500, 500).exp().sum()

expected = answers()
assert "openvino" in sys.modules and torch.get_num_threads() == 2
if os.fork() == 0:
    signal.alarm(30)
    torch.testing.assert_close(answers(), expected)
    sys.exit()  # as a worker does, which runs every destructor
assert (status := os.wait()[1]) == 0, status
torch.testing.assert_close(answers(), expected)
"""


def test_a_fork_after_both_engines_and_torch_have_run(built):
    shutil.copytree(built[1], "kept")
    command = [sys.executable, "-c", FORKING_SERVER, json.dumps(built[0].spec.to_json())]
    threads = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    done = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_backbone_that_gives_nan_for_any_image_is_an_error_of_its_own(built):
    runner = TorchRunner(built[0], torch.device("cpu"), "bf16")
    runner.model.scale *= torch.inf
    with pytest.raises(TauProbeError, match="NaN or infinite outputs on cpu in bf16"):
        runner(PIXELS)


def test_the_line_that_a_run_prints(built):
    shutil.copytree(built[1], "kept")
    assert encoder(built, "bf16").description() == "Running on cpu with OpenVINO in bf16."
    assert encoder(built).description(patches=True) == "Running on cpu with torch in fp32."
    cache.clear(Path("kept"))
    assert encoder(built).description() == "Running on cpu with torch in fp32."


@pytest.mark.parametrize(
    ("missing", "chosen", "fp32", "bf16"),
    [
        ("", "", engines.ONNX_RUNTIME, engines.OPENVINO),
        ("openvino", "", engines.ONNX_RUNTIME, None),
        ("onnxscript", "", None, None),
        ("", "openvino", engines.OPENVINO, engines.OPENVINO),
        ("", "onnxruntime", engines.ONNX_RUNTIME, None),
        ("", "torch", None, None),
    ],
)
def test_each_precision_has_one_engine(missing, chosen, fp32, bf16, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda module: module != missing)
    monkeypatch.setenv("TAU_PROBE_ENGINE", chosen)
    assert (engines.engine_for("fp32"), engines.engine_for("bf16")) == (fp32, bf16)


@pytest.mark.parametrize(("chosen", "message"), [("openvino", "`fast` extra"), ("tvm", "must be")])
def test_an_engine_that_is_asked_for_must_be_there(chosen, message, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda module: None)
    monkeypatch.setenv("TAU_PROBE_ENGINE", chosen)
    with pytest.raises(TauProbeError, match=message):
        engines.engine_for("fp32")


def test_only_means_over_a_maps_height_and_width_become_poolings():
    class Means(torch.nn.Module):
        def forward(self, maps):
            last = maps.permute(0, 2, 3, 1)
            pooled = [maps.mean((2, 3)), maps.mean((-1, -2), keepdim=True), last.mean((1, 2))]
            others = [maps.mean((1, 2)), last.mean((1, 2), keepdim=True), maps[0].mean((1, 2))]
            return dict(zip("abcdef", pooled + others, strict=True))

    image = torch.randn(1, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    expected = {name: value.numpy() for name, value in Means()(image + 1).items()}
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), Means())
    network[0].weight.data, network[0].bias.data = torch.eye(3)[..., None, None], torch.ones(3)
    with tracing():
        model = graph_of(network, image, list(expected))
    onnx.checker.check_model(model, full_check=True)
    kinds = [node.op_type for node in model.graph.node]
    assert (kinds.count("GlobalAveragePool"), kinds.count("ReduceMean")) == (3, 3)
    found = engines.onnx_runtime_session(model.SerializeToString(), "onnx", 1, 1)(image.numpy())
    torch.testing.assert_close(found, expected)


def test_attention_loses_its_nan_guard_and_a_networks_own_guard_stays():
    class Attention(torch.nn.Module):
        def forward(self, maps):
            sees = torch.ones(4, 4, dtype=torch.bool).tril()
            mixed = torch.nn.functional.scaled_dot_product_attention(maps, maps, maps, sees)
            roots = maps.sqrt()
            return {"mixed": mixed, "roots": torch.where(roots.isnan(), 0.0, roots)}

    image = torch.randn(1, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    expected = {name: value.numpy() for name, value in Attention()(image).items()}
    with tracing():
        model = graph_of(Attention(), image, list(expected))
    assert [node.op_type for node in model.graph.node].count("IsNaN") == 1
    found = engines.onnx_runtime_session(model.SerializeToString(), "onnx", 1, 1)(image.numpy())
    torch.testing.assert_close(found, expected)


FIRST_IMAGES_AT_ONCE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, onnx
from tau_probe.runtime.engines import openvino_session

model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    graph (uint8[1, 4] image) => (float[1, 4] features) { features = Cast<to = 1>(image) }''')
session = openvino_session(model.SerializeToString(), ["features"], "fp32", 2, 1)
together = threading.Barrier(8)
sys.setswitchinterval(1e-6)

def run(value):
    together.wait()
    return int(session(np.full((1, 4), value, np.uint8))["features"][0, 0])

print(list(ThreadPoolExecutor(8).map(run, range(8))))
"""


def test_openvinos_first_images_in_a_process_may_come_at_once():
    command = [sys.executable, "-c", FIRST_IMAGES_AT_ONCE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.stdout.strip() == str(list(range(8))), done.stderr
