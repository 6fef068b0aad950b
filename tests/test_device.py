"""Fitting, scoring and selection on a GPU, against the CPU."""

import copy
import io
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import (
    near_duplicates,
    own_weights,
    poor_head,
    some_strays,
    tolerate,
    too_few_to_calibrate,
    unreliable_tau,
)
from samples import TINY, clusters, files, rows, with_views
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tau_probe import (
    Detector,
    Embeddings,
    Probe,
    TauProbeError,
    TauProbeWarning,
    scorers,
    select,
    strategies,
)
from tau_probe import train as train_encoder
from tau_probe.active.strategies import STRATEGIES, herding
from tau_probe.core.devices import FULL_DEVICES, LOCKS
from tau_probe.detect.classifier import Classifier
from tau_probe.detect.scorers import SCORERS, tau_linear
from tau_probe.encode.reader import Reader
from tau_probe.jobs.ray_cluster.tasks import ScoreJob
from tau_probe.runtime import device_choice
from tau_probe.runtime.settings import Runtime

on_a_gpu = pytest.mark.device


@pytest.mark.skipif(torch.__version__ < "2.10", reason="not run: this torch takes no mock device")
def test_the_gpu_tests_pass_on_a_mock_gpu(request):
    """This keeps every tensor in its place. It says nothing of CUDA's own kernels."""
    command = [sys.executable, "-m", "pytest", "-p", "mock_gpu", "-m", "device", "-q", __file__]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.fixture
def gpu():
    return Runtime().torch_device()


@pytest.fixture
def places(gpu, monkeypatch):
    """Where classifiers were fitted and batches herded: "gpu" or "cpu", in order."""
    seen = []

    def watch(owner, name, features):
        usual = getattr(owner, name)

        def watched(*arguments):
            there = features(*arguments).device.type == gpu.type
            # MPS is meant to leave this work to the CPU.
            seen.append("gpu" if there == (gpu.type in FULL_DEVICES) else "cpu")
            return usual(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(Classifier, "fit_head", lambda _, known: known.features)
    watch(herding, "lazy_greedy", lambda kernel, *_: kernel)
    return seen


def described(each, seed, **options):
    images = with_views(clusters(each, seed, **options))
    noise = torch.randn(len(images), 4, 4, 12, generator=torch.Generator().manual_seed(seed))
    grids = images.features[:, None, None, :12] + noise
    extras = {"patches": grids, "logits": images.features[:, :4]}
    extras["view_logits"] = images.extras["view_features"][..., :4]
    return Embeddings(images.features, images.paths, images.labels, extras=images.extras | extras)


def assert_alike(found, expected):
    assert np.abs(found.score - expected.score).max() < 0.02 * expected.score.std()
    assert found.label == expected.label
    assert (found.is_ood == expected.is_ood).mean() > 0.9


@too_few_to_calibrate
@unreliable_tau
@on_a_gpu
@pytest.mark.parametrize("name", SCORERS)
def test_each_scorer_fits_as_on_the_cpu(name, gpu, places, monkeypatch):
    name += ":steps=3" * (name == "tau")
    monkeypatch.setattr(tau_linear, "_STEPS", 10)
    known, new = described(3, 0, classes=range(4)), described(4, 1, classes=range(6))
    fitted = Detector(name).to(gpu).fit(known)
    assert set(places) == {"gpu"}
    assert {tensor.device.type for tensor in fitted.buffers()} == {gpu.type}
    assert_alike(fitted.score(new), Detector(name).fit(known).score(new))


def messy(labelled):
    """Strays, near-duplicates and junk, with more images than the ridge's sketch has rows."""
    known = clusters(180, 0, width=40)
    strays = clusters(8, 1, classes=[7], width=40).labelled(["c0"] * 8)
    copies = Embeddings(known.features[:5] + 0.01, labels=known.labels[:5])
    images = Embeddings.concatenate([known, strays, copies])
    images = images if labelled else images.labelled([None] * len(images))
    junk = clusters(6, 2, classes=[8], width=40).labelled(["_junk"] * 6)
    return Embeddings.concatenate([images, junk])


@some_strays
@on_a_gpu
@pytest.mark.parametrize("labelled", [True, False])
def test_messy_data_fits_as_on_the_cpu(labelled, gpu):
    cpu, other = (Detector().to(device).fit(messy(labelled)) for device in ("cpu", gpu))
    assert other.model.summary.strays == cpu.model.summary.strays != []
    new = clusters(5, 3, classes=range(9), width=40)
    assert_alike(other.score(new), cpu.score(new))


@too_few_to_calibrate
@poor_head
@tolerate("Every image abstains")
@on_a_gpu
@pytest.mark.parametrize("classifier", ["linear", "model"])
def test_calibrating_and_updating_as_on_the_cpu(classifier, gpu):
    names = {"classes": ["c0", "c1", "c2", "c3"]} if classifier == "model" else {}
    found = [
        Detector("knn,vim", classifier=classifier, per_class=True, **names)
        .to(device)
        .fit(described(3, 0).pooled())
        .update(described(2, 1).pooled())
        .calibrate(described(20, 2))
        .decide(coverage=0.8, max_error=0.3)
        .score(described(5, 3, classes=range(5)))
        for device in (gpu, "cpu")
    ]
    assert_alike(*found)
    assert found[0].prediction_set == found[1].prediction_set


@on_a_gpu
@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "bald"])
def test_each_strategy_picks_as_on_the_cpu(name, gpu):
    junk = clusters(3, 2, classes=[5]).labelled(["_junk"] * 3)
    detector = Detector("knn").fit(Embeddings.concatenate([clusters(12, 0), junk]))
    pool = clusters(20, 1, classes=range(6))
    pool = Embeddings.concatenate([pool, Embeddings(pool.features + 1e-3)])
    pool.extras = {"predicted_loss": pool.features[:, :1]}
    options = {"strategy": name, "random_share": 0.2}
    cpu, other = (
        select(pool, 15, probe=Probe(None, detector.to(device)), **options)
        for device in ("cpu", gpu)
    )
    # Rounding may choose either of two near-duplicates.
    first, second = ({pick.index % 120 for pick in each.picks} for each in (cpu, other))
    assert len(second) == 15
    assert len(first & second) >= 12
    assert other.left_out == cpu.left_out


@on_a_gpu
def test_a_users_own_scorer_and_strategy_get_tensors_on_the_cpu(gpu):
    class Mean(scorers.Scorer):
        def fit(self, known):
            self.register_buffer("mean", torch.from_numpy(known.features.numpy().mean(0)))

        def forward(self, batch):
            return torch.from_numpy(np.linalg.norm((batch.features - self.mean).numpy(), axis=1))

    class Largest(strategies.Strategy):
        def choose(self, candidates, budget, generator):
            order = np.argsort(-candidates.features.numpy()[:, 0])
            return [strategies.Pick(int(row), "large") for row in order[:budget]]

    detector = Detector(Mean()).to(gpu).fit(clusters(5, 0), calibration=clusters(7, 2))
    assert (detector.calibration.size, detector.device.type) == (21, gpu.type)
    probe, pool = Probe(None, detector), clusters(5, 1)
    picked = select(pool, 1, probe=probe, strategy=Largest()).picks[0].index
    assert picked == pool.features[:, 0].argmax()


@on_a_gpu
def test_a_fit_that_does_not_fit_in_the_gpu_runs_on_the_cpu(gpu, monkeypatch):
    def fit(self, known, usual=Classifier.fit_head):
        if known.device.type != "cpu":
            raise torch.OutOfMemoryError
        usual(self, known)

    monkeypatch.setattr(Classifier, "fit_head", fit)
    monkeypatch.setattr("tau_probe.core.devices.FULL_DEVICES", {gpu.type})
    known, new = clusters(8, 0), clusters(5, 1, classes=range(5))
    with pytest.warns(TauProbeWarning, match="do not fit in the memory"):
        fitted = Detector("msp").to(gpu).fit(known)
    assert fitted.device.type == gpu.type
    assert_alike(fitted.score(new), Detector("msp").fit(known).score(new))


@own_weights
@on_a_gpu
def test_the_commands_follow_the_device(cli, data, backbone, places):
    running = "--precision fp32 --no-cache --device"
    for device, place in (("auto", "gpu"), ("cpu", "cpu")):
        places.clear()
        cli("fit", data.train, "--backbone", backbone, running, device, "--scorer knn")
        cli("select", data.pool, "--budget 5", f"--out {place}-batch.csv", running, device)
        assert len(set(places)) == 1
        assert places[0] == place or torch.backends.mps.is_available()
        cli("score", data.test, data.novel, f"--out {place}.csv", running, device)
    cpu, gpu = ([float(row["score"]) for row in rows(name)] for name in ("cpu.csv", "gpu.csv"))
    assert gpu == pytest.approx(cpu, abs=0.05 * np.std(cpu))


@on_a_gpu
def test_a_cold_start_follows_the_device(places):
    assert len(select(clusters(10, 0), 3).picks) == 3
    assert set(places) == {"gpu"}


@near_duplicates
@too_few_to_calibrate
@on_a_gpu
def test_a_trained_encoder_gives_a_probe_on_the_device(data, gpu):
    probe = train_encoder(data.train, "probe", objective="tau-moco", **TINY | {"epochs": 1})
    assert probe.detector.device.type == gpu.type
    assert np.isfinite(probe.score(data.test).score).all()


class OnEachOperation(TorchDispatchMode):
    """Calls `react` with the name and tensors of each operation on a GPU, before it runs."""

    def __init__(self, react):
        super().__init__()
        self.react = react

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        given = tree_leaves((arguments, named))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        devices = [each for each in given if isinstance(each, torch.device)]
        if any(each.type != "cpu" for each in devices + [each.device for each in tensors]):
            self.react(operation.overloadpacket.__name__, tensors)
        return operation(*arguments, **(named or {}))


def failing(message, when):
    def react(name, tensors):
        if when(name, tensors):
            raise RuntimeError(message)

    return OnEachOperation(react)


@pytest.fixture
def untried(gpu):
    """No device has been tried yet, before the test or after it."""

    def forget():
        device_choice.automatic_device.cache_clear()
        device_choice._try.cache_clear()

    forget()
    yield
    forget()


NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


@on_a_gpu
@pytest.mark.parametrize("message", [NO_KERNELS, OLD_DRIVER], ids=["no kernels", "an old driver"])
def test_a_gpu_that_fails_its_trial_is_passed_over(
    message, gpu, untried, cli, data, probe_folder, monkeypatch
):
    if message == OLD_DRIVER:
        monkeypatch.setattr(torch.get_device_module(gpu), "is_available", lambda: False)
    score = ("score", files(data.test)[0], "--precision fp32 --probe", probe_folder)
    with failing(message, lambda name, _: message == OLD_DRIVER or "conv" in name):
        said = cli(*score).err
        refused = cli(*score, "--device", gpu.type, code=1).err
    assert f"Running on cpu with torch in fp32. {gpu} was passed over: {message}\n" in said
    assert [row["error"] for row in rows("scores.csv")] == [""]
    assert f"Cannot use the device '{gpu.type}': {message}" in refused


@on_a_gpu
@pytest.mark.parametrize(
    ("operation", "named"), [("conv", "torch cannot run"), ("softmax", "failed")]
)
def test_a_device_error_stops_the_run_and_blames_no_image(operation, named, gpu, probe, data):
    error = "CUDA error: an illegal memory access was encountered"
    with (
        failing(error, lambda name, _: operation in name),
        pytest.raises(TauProbeError, match=error) as caught,
    ):
        probe.score(files(data.test)[0])
    assert named in str(caught.value)
    assert gpu.type in str(caught.value)


@on_a_gpu
def test_mps_running_out_of_memory_halves_the_batch(probe_folder, probe, data):
    images, small = files(data.test)[:4], Probe.load(probe_folder, precision="fp32")
    error = "MPS backend out of memory (MPS allocated: 8.9 GB)"
    with failing(error, lambda name, tensors: "conv" in name and len(tensors[0]) > 2):
        found = small.score(images)
    assert found.score == pytest.approx(probe.score(images).score, abs=1e-2)


@on_a_gpu
def test_an_attached_model_on_a_gpu(gpu, probe, timm_model, data):
    attached, images = probe.attach(copy.deepcopy(timm_model).to(gpu)), files(data.test)[::10]
    logits, found = attached(attached.preprocess(images))
    assert logits.device.type == gpu.type
    assert found.score == pytest.approx(probe.score(images).score, abs=1e-2)


@on_a_gpu
def test_a_device_that_takes_one_thread_is_only_used_under_its_lock(
    gpu, probe_folder, timm_model, data, monkeypatch
):
    monkeypatch.setitem(LOCKS, gpu.type, lock := threading.RLock())
    probe, images = Probe.load(probe_folder, device=gpu.type), files(data.test)[:2]
    attached, held = probe.attach(copy.deepcopy(timm_model).to(gpu)), []
    with OnEachOperation(lambda name, _: held.append((name, lock._is_owned()))):
        probe.warm_up().score(images)
        probe.score_features(probe.embed(images))
        attached(attached.preprocess(images))
    assert held
    assert [name for name, owned in held if not owned] == []


@on_a_gpu
def test_a_job_for_ray_holds_nothing_on_the_drivers_gpu(gpu, probe_folder, data):
    class Sender(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor):
                sent.add(value.device.type)

    probe, sent = Probe.load(probe_folder, device=f"{gpu.type}:0").warm_up(), set()
    job = ScoreJob(probe, None).for_workers()
    Sender(io.BytesIO()).dump(job)
    assert (sent, job.device, probe.detector.device.type) == ({"cpu"}, gpu.type, gpu.type)
    job.write(Reader(files(data.test)[:2], labelled=False), Path("part.csv"))
    assert (len(rows("part.csv")), job.probe.detector.device.type) == (2, gpu.type)
