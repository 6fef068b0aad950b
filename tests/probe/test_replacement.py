"""No save loses trained weights, learned images or another process's change."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import (
    near_duplicates,
    own_weights,
    some_strays,
    tolerate,
    tolerating,
    too_few_to_calibrate,
)
from PIL import Image
from samples import TINY, clusters, files

from tau_probe import Embeddings, Probe, TauProbeError, TauProbeWarning, train
from tau_probe.probe.probe import save_probe
from tau_probe.probe.replacement import SCAL
from tau_probe.training.checkpoint import Checkpoint

pytestmark = [near_duplicates, own_weights, some_strays, too_few_to_calibrate]
same_backbone = tolerate("The probe at probe keeps its backbone")
FROZEN = Path(__file__).parents[1] / "frozen"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def fitted(each=20, seed=0, **options):
    return Probe.fit_features(clusters(each, seed, **options), scorer="knn")


def store(name, images):
    np.savez(name, features=images.features.numpy(), label=images.labels)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "probe"
    with tolerating(near_duplicates, too_few_to_calibrate):
        train(data.train, folder, **TINY)
    return folder


def test_trained_weights_are_not_replaced(trained, cli, data, backbone, probe):
    before = contents(shutil.copytree(trained, "probe"))
    store("features.npz", clusters(20, seed=0))
    fitted().save("other")
    for command in (f"fit {data.train} --backbone {backbone}", "fit features.npz"):
        assert re.search("trained weights.*--out, or delete", cli(command, code=1).err)
    for command in ("update", "calibrate"):
        store("more.npz", clusters(10, seed=1))
        assert "trained weights" in cli(command, "more.npz --probe other --out probe", code=1).err
    # This one has the very same weights, but only points at them.
    pointing = f"encoder:local-dir:{Probe.load('probe').encoder.bundle}"
    for other in (probe, Probe.fit(data.test, backbone=pointing, scorer="knn")):
        with pytest.raises(TauProbeError, match=r"trained weights.*`out`"):
            other.save("probe")
    assert contents("probe") == before
    assert not list(Path().glob("probe-*"))


def test_a_training_replaces_only_its_own_weights(trained, data):
    first = Probe.load(trained)
    second = train(data.test, "second", **TINY)
    save_probe(first, "probe", training="one")
    Probe.load("probe").save("probe")
    for key in (None, "two", SCAL):
        with pytest.raises(TauProbeError, match="trained weights"):
            save_probe(second, "probe", training=key)
    save_probe(second, "probe", training="one")
    assert Probe.load("probe").info()["weights"] == second.info()["weights"]

    Probe.load("probe").update(files(data.pool)[0], ["blue"]).save("probe")
    with pytest.warns(TauProbeWarning, match="kept as probe-earlier-1"):
        save_probe(first, "probe", training="one")


def test_a_fit_on_fewer_images_keeps_the_earlier_probe(cli):
    store("all.npz", clusters(20, seed=0))
    store("few.npz", clusters(10, seed=1, classes=(0, 1)))
    cli("fit all.npz --out 'my probe'")
    before = contents("my probe")
    lacks = "kept as my probe-earlier-1, .* 60 of the 60 fitted images and the class c2"
    said = cli("fit few.npz --out 'my probe'", warns=lacks).err
    assert contents("my probe-earlier-1") == before
    assert Probe.load("my probe").classes == ["c0", "c1"]

    advised = shlex.split(re.search("`tau-probe (update .*)`", said)[1].replace("DATA", "few.npz"))
    cli(shlex.join(advised))
    assert Probe.load("my probe").info()["images"] == 80
    cli("fit few.npz --out 'my probe'", warns="kept as my probe-earlier-2, .* 60 of the 80")
    assert contents("my probe-earlier-1") == before


def test_a_kept_probe_still_finds_its_images(probe, data, feature_probe):
    Path("deep/down").mkdir(parents=True)
    Path("probe").symlink_to("deep/down")
    probe.save("probe")
    with pytest.warns(TauProbeWarning, match="down-earlier-1"):
        feature_probe.save("probe")
    paths = Probe.load("deep/down-earlier-1").detector.model.fitted_images.sample.paths
    assert sorted(Path(path).resolve() for path in paths) == files(data.train)


def test_only_a_loss_keeps_a_copy():
    known = clusters(20, seed=0)
    fitted().save("probe")
    more = Embeddings.concatenate([known, clusters(5, seed=1)])
    Probe.fit_features(more, scorer="mahalanobis").save("probe")
    Probe.load("probe").calibrate(clusters(10, seed=2)).save("probe")
    Probe.load("probe").update(clusters(5, seed=3)).save("probe")
    assert not list(Path().glob("probe-*"))
    with pytest.warns(TauProbeWarning, match=r"lacks \d+ of the \d+ calibration images\."):
        Probe.load("probe").calibrate(clusters(10, seed=4)).save("probe")

    fitted().save("labelled")
    with pytest.warns(TauProbeWarning, match="lacks the classes c0, c1, c2"):
        Probe.fit_features(known.features, scorer="knn").save("labelled")


def test_a_probe_that_cannot_be_read_is_kept(trained, feature_probe):
    shutil.copytree(trained, "probe")
    Path("probe/probe.json").write_text("{")
    before = contents("probe")
    with pytest.warns(TauProbeWarning, match="kept as probe-earlier-1, because it could not be"):
        feature_probe.save("probe")
    assert contents("probe-earlier-1") == before


def test_a_bundle_of_your_own_weights_is_kept(probe, data):
    probe.save("probe", bundle=True)
    other = Probe.fit(data.train, backbone=torch.nn.Conv2d(3, 8, 3), image_size=8, scorer="knn")
    with pytest.warns(TauProbeWarning, match="lacks the bundled weights"):
        other.save("probe")
    assert len(list(Path("probe-earlier-1").glob("backbone-*"))) == 1


@pytest.mark.parametrize("change", ["update", "calibrate"])
def test_of_two_changes_at_once_the_second_fails(change, cli, monkeypatch):
    fitted().save("probe")
    first, second = Probe.load("probe"), Probe.load("probe")
    first.update(clusters(5, seed=1)).save("probe")
    first.update(clusters(5, seed=2)).save("probe")
    getattr(second, change)(clusters(10, seed=3))
    with pytest.raises(TauProbeError, match="saved again after this one was loaded"):
        second.save(Path("probe").absolute())
    second.save("elsewhere")

    save = Probe.save

    def overtaken(probe, path):
        save(first.update(clusters(5, seed=4)), path)
        save(probe, path)

    monkeypatch.setattr(Probe, "save", overtaken)
    store("more.npz", clusters(10, seed=5))
    assert "saved again" in cli(change, "more.npz", code=1).err
    assert Probe.load("probe").info() == first.info()


def test_an_update_does_not_forget_in_place(cli, monkeypatch):
    monkeypatch.setattr("tau_probe.detect.fitted_images.MAX_BANK_ROWS", 30)
    store("all.npz", clusters(20, seed=0))
    store("more.npz", clusters(2, seed=1))
    cli("fit all.npz")
    before = contents("probe")
    for out in ("", "--out ./probe"):
        assert re.search("30 of its 60.*--out, or fit", cli("update more.npz", out, code=1).err)
    with pytest.warns(TauProbeWarning, match="keeps 30 of its 60"):
        updated = Probe.load("probe").update("more.npz")
    with pytest.raises(TauProbeError, match="forgets the others"):
        updated.save("probe")
    cli("update more.npz --out smaller", warns="keeps 30 of its 60")
    with pytest.raises(TauProbeError, match="forgets the others"):
        Probe.load("smaller").save("probe")
    assert contents("probe") == before
    cli("calibrate more.npz")
    cli("fit all.npz more.npz")
    assert Probe.load("probe").info()["images"] == 66


@pytest.mark.parametrize("older", [False, True], ids=["new", "named at random"])
def test_a_loaded_probe_finds_its_weights_after_another_save(older, trained, data):
    shutil.copytree(FROZEN / "v2/probe" if older else trained, "probe")
    waiting = Probe.load("probe", precision="fp32")
    expected = Probe.load("probe", precision="fp32").score(data.test).score
    Probe.load("probe", alpha=0.2).save("probe")
    assert waiting.score(data.test).score == pytest.approx(expected)


def test_weights_are_named_by_content(probe):
    for folder in ("a", "b"):
        probe.save(folder, bundle=True)
    assert contents("a") == contents("b")


def test_each_training_resumes_its_own_checkpoint():
    model = torch.nn.Linear(1, 1)
    optimiser = torch.optim.SGD(model.parameters())
    first, second = (Checkpoint(Path(".checkpoint"), key) for key in ("first", "second"))
    first.save(model, optimiser, [{"loss": 1.0}] * 9)
    with pytest.warns(TauProbeWarning, match="other settings or images. It is kept"):
        assert second.restore(model, optimiser) == []
    second.save(model, optimiser, [{"loss": 2.0}])
    with pytest.warns(TauProbeWarning, match="It is kept"):
        assert first.restore(model, optimiser) == [{"loss": 1.0}] * 9
    second.save(model, optimiser, [{"loss": 2.0}] * 2)  # as if both ran at once
    second.path.unlink()  # as a finished run does
    assert len(first.restore(model, optimiser)) == 9


@same_backbone
@pytest.mark.parametrize("bundle", ["", "--bundle"])
def test_fitting_again_with_an_option_keeps_the_backbone(bundle, cli, data, backbone, monkeypatch):
    monkeypatch.setattr("tau_probe.probe.encoder_choice._PATCH_SIDES", ((1000, 64),))
    cli("fit", data.test / "red", "--scorer knn --resize pad --backbone", backbone, bundle)
    first = Probe.load("probe").encoder.spec
    steps = [("--image-size 56", 56, "longest", False)]
    if not bundle:  # Quantising is slow, and the next test does it on a bundle.
        steps += [("--precision int8", 56, "longest", True)]
    steps += [("--inspect", 64, "area", False), ("", 64 if bundle else 32, "squash", False)]
    for options, side, mode, int8 in steps:
        cli("fit", data.test / "red", "--scorer knn", options)
        probe = Probe.load("probe")
        spec, seen = probe.encoder.spec, probe.encoder.spec.preprocessing
        assert (spec.name, spec.weights) == (first.name, first.weights)
        assert (seen.size[0], seen.mode, bool(spec.graph)) == (side, mode, int8)
        assert bool(probe.encoder.bundle) == bool(bundle)
        assert np.isfinite(probe.score(files(data.pool)[0]).score).all()


@same_backbone
@pytest.mark.parametrize("options", ["--image-size 56", "--precision int8"])
def test_trained_weights_take_an_option_and_stay(options, trained, cli, data):
    shutil.copytree(trained, "probe")
    cli("fit", data.train, "--scorer knn", options)
    probe = Probe.load("probe")
    spec = probe.encoder.spec
    assert spec.trained
    assert (spec.preprocessing.size[0], bool(spec.graph)) in [(56, False), (32, True)]
    assert contents(probe.encoder.bundle) == contents(Probe.load(trained).encoder.bundle)
    assert np.isfinite(probe.score(files(data.pool)[0]).score).all()


def test_a_probe_as_the_backbone_learns_a_window_for_deep_images(probe_folder):
    values = np.random.default_rng(0).integers(29_000, 31_000, (8, 32, 32), np.uint16)
    Path("deep").mkdir()
    for number, each in enumerate(values):
        Image.fromarray(each).save(f"deep/{number}.png")
    seen = Probe.fit("deep", backbone=probe_folder, scorer="knn").encoder.spec.preprocessing
    assert seen.window == pytest.approx((29_000, 31_000), abs=500)
