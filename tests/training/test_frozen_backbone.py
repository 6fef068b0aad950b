"""With no recipe, only a head is trained, and the backbone sees each view of an image once."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import near_duplicates, too_few_to_calibrate, unreliable_tau
from samples import TINY, files, rows
from sklearn.metrics import roc_auc_score

import tau_probe
from tau_probe import Probe, TauProbeError, TauProbeWarning, run_scal, train
from tau_probe.backbones.adapters.trained import EncoderConfig
from tau_probe.backbones.dropout import BaldHead
from tau_probe.backbones.feature_head import FeatureHead
from tau_probe.encode import pipeline
from tau_probe.training import loop
from tau_probe.training.objectives import OBJECTIVES
from tau_probe.training.recipe import resolve

pytestmark = [near_duplicates, too_few_to_calibrate]
HEAD = {"head_width": 32, "min_steps": 12, "epochs": 1, "batch_size": 16, "precision": "fp32"}


@pytest.fixture(autouse=True)
def _small_default(backbone, monkeypatch):
    monkeypatch.setattr("tau_probe.backbones.loader.DEFAULT_BACKBONE", backbone)


@pytest.fixture
def rendered(monkeypatch):
    """How often each view of each image, by hash, was made for the backbone."""
    counts, render = Counter(), pipeline.render

    def counting(image, view, content, preprocessing):
        counts[view, content] += 1
        return render(image, view, content, preprocessing)

    monkeypatch.setattr(pipeline, "render", counting)
    return counts


def truth(folder):
    return [path.parent.name for path in files(folder)]


def test_which_settings_keep_the_backbone_frozen():
    frozen = [{}, {"backbone": "x"}, {"backbone": "x", "width": 4}, {"objective": "simclr"}]
    assert all(resolve(None, given).frozen for given in frozen)
    assert not any(resolve(None, given).frozen for given in ({"width": 4}, {"frozen": False}))
    assert not any(resolve(name, {"backbone": "x"}).frozen for name in ("fine-tune", "scal-small"))
    assert (resolve(None, {}).min_steps > 0, resolve(None, {"epochs": 3}).min_steps) == (True, 0)


@unreliable_tau
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_trains_a_head_and_leaves_the_backbone(objective, data, probe):
    trained = train(data.train, objective=objective, queue=32, views=1, **HEAD)
    kind, info = OBJECTIVES[objective], trained.info()
    assert info["weights"] == probe.info()["weights"]
    assert info["backbone"].endswith(f"+{objective} head")
    assert info["training"]["epochs"] == 4  # 54 images make 3 steps an epoch.
    assert not list(Path("probe").glob("backbone-*"))
    found = trained.score(data.test)
    assert found.label == (truth(data.test) if kind.supervised else [None] * 30)
    assert np.isfinite(found.temperature).all() == kind.learns_temperature
    assert ("tau" in info["direction"]) == kind.learns_temperature


def test_a_temperature_that_points_the_wrong_way_is_reported(data, monkeypatch):
    monkeypatch.setattr("tau_probe.training.trainer.metrics.auroc", lambda *_: 0.2)
    with pytest.warns(TauProbeWarning, match="tau is unreliable"):
        train(data.train, objective="tau-simclr", views=1, **HEAD)


def test_a_head_is_an_ordinary_probe(cli, data, probe, timm_model, rendered):
    trained = train(data.train, calibration=data.pool, cache=True, **HEAD)
    expected = trained.score(data.test).score
    assert roc_auc_score([0] * 30 + [1] * 20, [*expected, *trained.score(data.novel).score]) > 0.9

    # The backbone's own cache serves it, and other ways to run it agree.
    rendered.clear()
    Probe.load("probe", precision="fp32", cache=True).score(data.train)
    assert not rendered
    attached = trained.attach(timm_model)
    assert attached(attached.preprocess(data.test))[1].score == pytest.approx(expected, abs=1e-3)
    assert tau_probe.export(trained, "p.pt2", check=data.novel)["largest_difference"] < 0.01
    trained.save("bundled", bundle=True)
    bundled = Probe.load("bundled", precision="fp32")
    assert bundled.info()["bundled"]
    assert bundled.score(data.test).score == pytest.approx(expected, abs=1e-4)

    assert len(tau_probe.select(data.test, 5, probe=trained).picks) == 5
    assert json.loads(cli("eval --json --id", data.test).out)
    assert "supcon head" in cli("info").out
    trained.update(data.novel).save("probe")
    assert set(Probe.load("probe").score(data.novel).label) == {"noise"}


def test_a_head_is_not_mixed_up_with_its_backbone_or_another_head(data, probe, backbone):
    first, second = (train(data.train, f"p{seed}", seed=seed, views=0, **HEAD) for seed in (0, 1))
    for other in (probe, second):
        with pytest.raises(TauProbeError, match="another trained head"):
            first.score_features(other.embed(data.test))
    for other in (probe, second):
        with pytest.raises(TauProbeError, match="holds trained weights"):
            other.save("p0")
    features = first.embed(data.test)
    with pytest.raises(TauProbeError, match="weights are in its probe"):
        Probe.fit_features(features, truth(data.test), scorer="knn").score(data.novel)
    refitted = Probe.fit(data.pool, backbone="p0", scorer="knn", precision="fp32")
    assert torch.equal(refitted.embed(data.test).features, features.features)
    assert first.encoder.as_its_model_sees().spec == first.encoder.spec
    assert refitted.info()["calibration"] == "none"  # The head may have trained on them.
    assert train(data.test, "p2", backbone="p0", views=0, **HEAD).info()["backbone"].count("+") == 1


def test_only_labelled_images_get_views_and_nothing_is_embedded_twice(data, rendered):
    settings = {"oracle": True, "test": data.test, "shift_images": 2, "cache": True, **HEAD}
    run_scal(data.pool, rounds=2, budget=20, **settings)
    (run,) = run_scal(data.pool, rounds=3, **settings)
    assert set(rendered.values()) == {1}
    labelled = {row["hash"] for n in (1, 2, 3) for row in rows(f"run/round-0{n}.csv")}
    trained = labelled - {content for query in run.queries for content in query["withheld"]}
    augmented = Counter(content for view, content in rendered if view.startswith("training"))
    assert augmented == dict.fromkeys(trained, 2)
    assert sum(view.startswith("corrupted") for view, _ in rendered) == 2
    last = run.rounds[-1]
    assert (last["labels"], last["accuracy"], last["shift_source"]) == (60, 1, "generated")
    assert Probe.load("run/probe").score(data.test).label == truth(data.test)


def test_a_run_queries_through_its_own_probe_if_the_backbone_has_changed(data, backbone):
    settings = {"oracle": True, "budget": 15, "views": 0, **HEAD}
    run_scal(data.pool, rounds=1, **settings)
    shutil.copytree("run", "other")
    run_scal(data.pool, rounds=2, **settings)
    stored = json.loads(Path("other/run.json").read_text())
    stored["recipe"]["image_size"] = 64
    Path("other/run.json").write_text(json.dumps(stored))
    run_scal(data.pool, "other", rounds=2, **settings)
    assert rows("other/round-02.csv") == rows("run/round-02.csv")


def test_a_step_sees_two_different_stored_views_of_each_image():
    stored = torch.arange(300.0).reshape(100, 3, 1)
    first, second = loop._view_picker(OBJECTIVES["supcon"])(stored)[:, 0].chunk(2)
    assert (first // 3).tolist() == (second // 3).tolist() == list(range(100))
    assert (first != second).all()
    assert set((first % 3).tolist()) == {0, 1, 2}


def test_a_far_image_gets_no_longer_features_than_a_near_one():
    torch.manual_seed(0)
    head, known = FeatureHead(EncoderConfig(8), {"features": 4, "layers": 6}), torch.randn(50, 10)
    head.eval().standardise_on(known)
    far = known.mean(0) + 100 * (known - known.mean(0))
    torch.testing.assert_close(head.outputs(far), head.outputs(known), atol=1e-4, rtol=0)


def test_bald_on_a_head_by_hand():
    """One unit, of value 1 and dropped half the time, gives logits of (0, 0) or (4, -4)."""
    head = FeatureHead(EncoderConfig(1, dropout=0.5, classes=["a", "b"]), {"features": 1})
    head.model.model[0].weight.data.fill_(1)
    head.classifier.load_state_dict({"weight": torch.tensor([[2.0], [-2]]), "bias": torch.zeros(2)})
    torch.manual_seed(0)
    found = BaldHead(head, None, 2000).outputs(torch.ones(1, 1))
    assert found["logits"][0].tolist() == pytest.approx([2, -2], abs=1e-3)
    # H(0.75, 0.25) = 0.562, less the mean of H(0.5, 0.5) = 0.693 and 0.003
    assert float(found["bald"]) == pytest.approx(0.214, abs=0.005)


@pytest.mark.parametrize("settings", [HEAD, TINY], ids=["head", "whole network"])
def test_a_weak_classifier_of_our_own_raises_no_doubt_of_its_class_order(settings, data):
    weak = train(data.train, objective="cross-entropy", learning_rate=1e-9, seed=1, **settings)
    assert np.mean(np.equal(weak.score(data.train).label, truth(data.train))) < 0.5
    weak.update(data.test)  # A warning would fail the test.
    with pytest.warns(TauProbeWarning, match="class order may be wrong"):
        Probe.fit(data.test, backbone="probe", classifier="model", classes="red,green,blue")
