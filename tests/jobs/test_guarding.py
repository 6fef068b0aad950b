"""Guarding a model from the command line, and the mistakes that would lose or hide something."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import own_weights
from PIL import Image
from samples import clusters, files, rows

from tau_probe import Embeddings, Probe, TauProbeWarning, export, score_pool


def test_a_modules_own_head_everywhere(data):
    torch.manual_seed(0)
    layers = [torch.nn.AdaptiveAvgPool2d(3), torch.nn.Flatten(), torch.nn.Linear(27, 3, bias=False)]
    model = torch.nn.Sequential(*layers).eval()
    model[2].weight.data = torch.eye(3).repeat_interleave(9, dim=1)
    options = {"backbone": model, "image_size": 16, "precision": "fp32"}
    probe = Probe.fit(data.train, classifier="model", calibration=data.pool, **options)
    assert (probe.classes, probe.info()["inputs"]["features"]) == (["red", "green", "blue"], 27)
    probe.detector.decide(coverage=0.8, max_error=0.1)
    attached, images = probe.attach(model), [*files(data.test)[::6], *files(data.novel)[:2]]
    logits, found = attached(attached.preprocess(images))
    assert found.label == [probe.classes[k] for k in logits.argmax(1)]
    assert found.abstain.tolist()[-2:] == [True, True]
    export(probe, "p.pt2", check=images)
    pixels = torch.tensor(np.stack([Image.open(path) for path in images]))
    graph = torch.export.load("p.pt2").module()(pixels)
    assert graph["abstain"].tolist() == found.abstain.tolist()
    assert graph["prediction_set"].tolist() == found.in_set.tolist()


def test_calibrate_update_and_the_columns_asked_for(cli, data, probe_folder):
    shutil.copytree(probe_folder, "probe")
    assert "90 separate calibration images" in cli("calibrate", data.pool).err
    Path("empty.png").touch()
    cli("score empty.png --coverage 0.9 --max-error 0.1 --probabilities", data.test, data.novel)
    broken, *table = rows("scores.csv")
    assert list(broken)[7:] == [
        "nearest_known",
        "group",
        "prediction_set",
        "abstain",
        "probabilities",
    ]
    assert (broken["abstain"], broken["prediction_set"]) == ("true", "")
    for row in table[:30]:
        assert Path(row["nearest_known"]).resolve().parent == data.train / row["label"]
        assert json.loads(row["prediction_set"])[0] == row["label"]
        assert json.loads(row["probabilities"])[row["label"]] == pytest.approx(
            float(row["confidence"]), abs=1e-5
        )
    assert {(row["abstain"], row["group"]) for row in table[30:]} == {("true", "1")}
    said = cli("update --out more", data.novel).err
    assert "in 4 classes" in said
    assert re.search(r"noise \d+% of 20", said)  # The calibration images had none of it.
    assert len(Probe.load("probe").classes) == 3
    assert "error among the most confident" in cli("eval --max-error 0.1", data.test).out


def test_flagged_images_are_grouped_beyond_the_highest(feature_probe):
    pool = [clusters(20, seed=1), clusters(700, 2, classes=(6,)), clusters(300, 3, classes=(8,))]
    score_pool(feature_probe, Embeddings.concatenate(pool), "scores.csv")
    table = rows("scores.csv")
    assert not any(row["group"] for row in table if row["is_ood"] == "false")
    first, second = ({row["group"] for row in part} for part in (table[60:760], table[760:]))
    assert len(first) == len(second) == 1
    assert first != second


def test_backbones_are_compared_by_leaving_classes_out(cli, data, backbone):
    (row,) = json.loads(cli(f"eval --json --backbone {backbone}", data.train).out)
    assert (row["backbone"], row["accuracy"]) == (backbone, 1)
    assert row["auroc"] > 0.95


def test_a_probe_that_cannot_flag_says_so_every_time(cli):
    np.savez("pool.npz", features=clusters(20, seed=1, classes=(7,)).features)
    with pytest.warns(TauProbeWarning, match="no image can be flagged"):
        (probe := Probe.fit_features(clusters(4, seed=0))).save("probe")
    said = cli("score pool.npz", warns="no image can be flagged").err
    assert "Nothing could have been flagged" in said
    assert "Drift: no" not in said
    assert {row["is_ood"] for row in rows("scores.csv")} == {""}
    with pytest.warns(TauProbeWarning, match="no image can be flagged"):
        probe.score_features(clusters(1, seed=1))


def test_score_fails_when_it_did_nothing(cli, probe_folder):
    Path("a.png").write_text("no picture")
    assert "No image could be read" in cli("score a.png --probe", probe_folder, code=1).err
    assert rows("scores.csv")[0]["error"]
    assert "twice" in cli("score a.png --probe one --probe=two", code=2).err


def test_a_report_never_replaces_labels(cli, data, probe_folder):
    Path("labels.csv").write_text(text := "path,label\na.png,cat\n")
    for command in ("score", "eval"):
        assert (
            "is kept"
            in cli(command, data.test, "--report labels.csv --probe", probe_folder, code=1).err
        )
    assert Path("labels.csv").read_text() == text
    assert (
        "would replace"
        in cli("score --report scores.csv", data.test, "--probe", probe_folder, code=1).err
    )


@own_weights
def test_fitting_again_keeps_the_backbone_and_the_classes(cli, data, probe_folder):
    shutil.copytree(probe_folder, "probe")
    before = Probe.load("probe").info()
    cli("fit --backbone probe", data.novel, warns="earlier-1, .* classes blue, green, red")
    assert Probe.load("probe-earlier-1").info() == before
    cli("fit", data.pool, warns=["keeps its backbone", "kept as probe-earlier-2"])
    assert Probe.load("probe").info()["weights"] == before["weights"]


def test_a_tilde_is_the_home_folder(feature_probe, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    feature_probe.save("~/probe")
    score_pool(Probe.load("~/probe"), clusters(2, seed=1), "~/scores.csv", report="~/r.html")
    assert {"probe", "scores.csv", "r.html"} <= {path.name for path in Path("home").iterdir()}
    assert not Path("~").exists()
