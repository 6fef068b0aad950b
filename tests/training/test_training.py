import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import near_duplicates, own_weights, too_few_to_calibrate
from PIL import Image
from samples import TINY, files
from servers import free_ports

from tau_probe import Probe, TauProbeError, TauProbeWarning, train
from tau_probe.core import zoo
from tau_probe.core.rows import Rows
from tau_probe.encode.augment import augment
from tau_probe.runtime.settings import Runtime
from tau_probe.training import image_set, loop
from tau_probe.training.checkpoint import Checkpoint
from tau_probe.training.objectives import OBJECTIVES
from tau_probe.training.optimisers import rate_at
from tau_probe.training.recipe import Recipe, resolve
from tau_probe.training.trainer import Trainer, warn_of_collapse


@near_duplicates
@too_few_to_calibrate
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_gives_an_ordinary_probe(objective, data):
    # A network this small maps some images to one point, and how many depends on the CPU.
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", r"\d+ of the calibration images are near")
        probe = train(data.pool, objective=objective, withhold=0.3, queue=32, **TINY)
    counts = re.findall(r"(\d+) of the calibration images are near", str([*map(str, caught)]))
    kind, info = OBJECTIVES[objective], probe.info()
    assert (info["images"], info["calibration"]) == (63, "separate")
    assert info["calibration_images"] + sum(map(int, counts)) == 27
    assert probe.scorers == [kind.scorer]
    assert bool(probe.classes) == kind.supervised
    found = probe.score(data.test)
    assert len(set(found.score)) > 25
    assert np.isfinite(found.temperature).all() == kind.learns_temperature


@near_duplicates
def test_training_is_kept_when_the_withheld_images_are_near_duplicates(data):
    Path("frames").mkdir()
    for number, path in enumerate(files(data.test)):
        for level in range(4):  # the same pixels in files that differ
            Image.open(path).save(f"frames/{level}-{number}.png", dpi=(72 + level, 72))
    with pytest.warns(TauProbeWarning, match="near-duplicates.*no threshold"):
        train("frames", "probe", objective="simclr", **TINY)
    probe = Probe.load("probe")
    assert probe.info()["calibration"] == "none"
    assert probe.calibrate(data.pool).info()["calibration"] == "separate"


@near_duplicates
@too_few_to_calibrate
@own_weights
def test_the_temperature_is_reported_against_the_floor_it_was_trained_with(data):
    settings = {"objective": "tau-simclr", "min_temperature": 0.04, "learning_rate": 1e-3}
    probe = train(data.train, "probe", **settings, **TINY)
    refitted = Probe.fit(data.pool, backbone="probe", scorer="tau")
    for each in (probe, Probe.load("probe"), refitted):
        found = each.score(data.test)
        assert found.temperature == pytest.approx(0.04 * (1 + np.exp(found.score)), rel=1e-5)


@near_duplicates
@too_few_to_calibrate
@own_weights
def test_supcon_learns_and_its_encoder_serves_as_a_backbone(cli, data):
    options = "--epochs 8 --set width=4 --set withhold=0 --report r.html"
    cli("train", data.train, options, warns="has no threshold")
    cli("fit", data.pool, "--backbone probe --out second")
    for folder in ("probe", "second"):
        assert Probe.load(folder).score(data.test).label == [
            p.parent.name for p in files(data.test)
        ]
    assert "Most uncertain" in Path("r.html").read_text()


@near_duplicates
@too_few_to_calibrate
def test_cross_entropy_keeps_its_head(data):
    probe = train(
        data.train, objective="cross-entropy", learning_rate=0.02, **TINY | {"epochs": 20}
    )
    logits = probe.encoder.embed(data.test).extras["logits"]
    truth = [path.parent.name for path in files(data.test)]
    assert [probe.classes[index] for index in logits.argmax(1)] == truth
    assert probe.score(data.test).label == truth
    assert probe.encoder.backbone().network.class_names() == ["blue", "green", "red"]


@near_duplicates
@too_few_to_calibrate
def test_deep_images_share_one_window():
    random = np.random.default_rng(0)
    Path("deep").mkdir()
    for number in range(8):
        values = random.integers(29_000, 31_000, (32, 32), np.uint16)
        Image.fromarray(values).save(f"deep/{number}.png")
    seen = train("deep", objective="simclr", **TINY).encoder.spec.preprocessing
    assert seen.window == pytest.approx((29_000, 31_000), abs=500)
    assert seen.framing == "squash"


@near_duplicates
@too_few_to_calibrate
def test_only_the_same_training_replaces_trained_weights(data, monkeypatch):
    train(data.test, **TINY)
    before = train(data.test, **TINY, alpha=0.2).info()
    monkeypatch.setattr("tau_probe.training.trainer.run_epochs", None)  # It must not start.
    for images, settings in ((data.train, {}), (data.test, {"learning_rate": 0.001})):
        with pytest.raises(TauProbeError, match="holds trained weights"):
            train(images, **TINY, **settings)
    assert Probe.load("probe").info() == before
    assert before["alpha"] == 0.2


def test_fine_tuning_moves_a_pretrained_backbone(data, backbone, probe):
    tuned = train(data.train, recipe="fine-tune", backbone=backbone, calibration=data.test, **TINY)
    before, after = (each.embed(data.test).features for each in (probe, tuned))
    assert before.shape == after.shape
    assert not torch.allclose(before, after, atol=1e-3)


@near_duplicates
@too_few_to_calibrate
def test_moco_resumes_exactly_even_when_streamed(data, monkeypatch):
    settings = {**TINY, "objective": "tau-moco", "queue": 32, "epochs": 3, "optimiser": "lars-adam"}
    expected, save, saved = (
        train(data.train, "whole", **settings).info()["weights"],
        Checkpoint.save,
        [],
    )

    def interrupted(*arguments):
        save(*arguments)
        saved.append(len(arguments[-1]))
        if len(saved) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(image_set, "_MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Checkpoint, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(data.train, "resumed", **settings)
    assert train(data.train, "resumed", **settings).info()["weights"] == expected
    assert saved == [1, 2, 3]


def test_a_loss_that_blows_up_stops_with_a_message(data):
    with pytest.raises(TauProbeError, match="NaN in epoch"):
        train(data.train, learning_rate=1e30, **TINY)


@near_duplicates
@too_few_to_calibrate
def test_collapse_is_noticed(data, monkeypatch):
    monkeypatch.setattr(loop, "augment", lambda images, *_: 0 * images)
    with pytest.raises(TauProbeError, match=r"collapsed.*3\.434"):  # ln(2 * 16 - 1)
        train(data.train, **TINY | {"epochs": 7})
    with pytest.warns(TauProbeWarning, match="temperatures have collapsed"):
        train(data.train, objective="tau-simclr", learning_rate=1e-9, **TINY)


def test_temperatures_at_the_floor_count_as_collapsed():
    warn_of_collapse([0.0201, 0.0204, 0.0230], floor=0.01)  # A warning would fail the test.
    with pytest.warns(TauProbeWarning, match="within 5% of min_temperature"):
        warn_of_collapse([0.0201, 0.0204, 0.0230], floor=0.02)


def test_a_training_has_the_key_that_earlier_releases_stored():
    """So its checkpoint still resumes, and it may still replace its own probe."""
    images = image_set.ImageSet(np.empty(0), np.empty(0), Rows.of([]))
    assert Trainer(resolve("scratch", {}), Runtime()).key(images, 0).startswith("ccf420e7847b0b27")


def test_schedules():
    cosine = Recipe(learning_rate=1, warmup=0.1)
    assert [rate_at(step, 100, cosine) for step in (0, 9, 55)] == pytest.approx([0.1, 1, 0.5])
    stepped = resolve("scal-cifar10", {})
    assert [rate_at(step, 200, stepped) for step in (159, 160)] == pytest.approx([0.1, 0.01])


@pytest.mark.parametrize("kind", ["crop", "crop-grey", "simclr", "simclr-sharp"])
def test_each_image_gets_its_own_view(kind):
    torch.manual_seed(0)
    views = augment(torch.rand(1, 3, 32, 32).repeat(20, 1, 1, 1), kind, flip=True)
    assert len(views.flatten(1).unique(dim=0)) > 15
    assert 0 <= views.min() <= views.max() <= 1.0001


@pytest.mark.parametrize("name", zoo.recipes())
def test_zoo_recipes_resolve_and_yield_to_options(name):
    assert resolve(name, {"budget": 3, "width": None}) == Recipe(
        **zoo.recipes()[name] | {"budget": 3}
    )


# Two processes must get the gradient that one gets from the whole batch, then run a command.
TWO_PROCESSES = """
import sys, torch
from tau_probe.core import losses
from tau_probe.training import distributed
from tau_probe_cli.main import run
with distributed.joined(torch.device("cpu")):
    torch.manual_seed(0)
    layer, inputs, labels = torch.nn.Linear(4, 3), torch.randn(8, 4), torch.arange(8) % 3
    whole = losses.supcon(losses.cosines(layer(inputs)), labels, 5.0)
    (expected,) = torch.autograd.grad(whole, layer.weight)
    shared = torch.nn.parallel.DistributedDataParallel(layer)
    gathered = distributed.gather(shared(inputs.chunk(2)[distributed.rank()]))
    losses.supcon(losses.cosines(gathered), labels, 5.0).backward()
    torch.testing.assert_close(layer.weight.grad, expected)
    run(sys.argv[1:])
"""


def test_torchrun_gathers_negatives(data, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    Path("two.py").write_text(TWO_PROCESSES)
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    launch += f" --master-port {free_ports(1)[0]}"
    options = "--oracle --rounds 2 --budget 20 --epochs 2 --set width=4 --device cpu"
    subprocess.run(
        [sys.executable, *launch.split(), "two.py", "scal", data.pool, *options.split()], check=True
    )
    assert Probe.load("run/probe").info()["images"] == 36
