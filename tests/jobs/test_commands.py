"""The main job from the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights, some_strays
from samples import files, rows

from tau_probe import Probe


@own_weights
def test_fit_then_score(cli, data, backbone):
    shutil.copytree(data.train, "train")
    shutil.copytree(data.test, "pool/known")
    shutil.copytree(data.novel, "pool/novel")
    Path("pool/broken.jpg").write_bytes(b"")
    Path("pool/notes.txt").write_text("not a picture")
    cli(f"fit --backbone {backbone} --scorer auto,knn,tau")
    said = cli("score pool/")
    table = rows("scores.csv")
    released = "path,score,p_value,is_ood,label,confidence,error,knn,tau,temperature"
    assert ",".join(table[0]) == released + ",nearest_known,group"
    assert [table[0][key] for key in ("path", "score", "error")] == [
        "pool/broken.jpg",
        "",
        "empty file",
    ]
    assert all(row["label"] == Path(row["path"]).parent.name for row in table[1:31])
    assert [row["is_ood"] for row in table[1:31]].count("true") <= 5
    assert {row["is_ood"] for row in table[31:]} == {"true"}
    assert "not an image (1)" in said.err
    assert not said.out
    ours = Probe.load("probe").score("pool").score[1:]
    assert [float(row["score"]) for row in table[1:]] == pytest.approx(ours, abs=1e-4)
    assert "empty file" in cli("score pool --strict", code=1).err
    assert rows("scores.csv") == table
    assert json.loads(cli("info --json").out)["classes"] == ["blue", "green", "red"]


@own_weights
@pytest.mark.parametrize("name", ["features.npz", "features.parquet"])
def test_embeddings_stand_in_for_images(name, cli, data, backbone, probe):
    cli("embed", data.train, f"--backbone {backbone} --precision fp32 --out {name}")
    cli(f"fit {name}")
    found = Probe.load("probe", precision="fp32").score(data.test).score
    assert found == pytest.approx(probe.score(data.test).score, abs=1e-3)
    cli(f"score {name}")
    assert [Path(row["path"]).resolve() for row in rows("scores.csv")] == files(data.train)
    if name.endswith("npz"):
        with np.load(name) as stored:
            assert len(stored["features"]) == len(stored["path"]) == 60


def test_eval(cli, data, probe_folder):
    options = (
        "--probe",
        probe_folder,
        "--id",
        data.test,
        "--ood",
        data.novel,
        "--shift",
        data.pool,
    )
    found = json.loads(cli("eval --json", *options).out)
    assert found["detection"][0]["auroc"] == 1
    assert [(row["data"], row["accuracy"]) for row in found["classification"]] == [
        ("id", 1),
        ("pool", 1),
    ]
    assert "FPR95" in cli("eval", *options).out
    assert "also fitted on" in cli("eval --probe", probe_folder, "--id", data.train, code=1).err


@some_strays
@own_weights
def test_demo(cli, backbone):
    said = cli(f"demo --backbone {backbone}")
    assert "$ tau-probe fit demo/train" in said.err
    assert "held out" in said.out
    assert len(rows("demo/scores.csv")) == 136
    assert Path("demo/report.html").exists()


def test_cache_and_zoo(cli, data, probe_folder):
    cli("score --no-cache --probe", probe_folder, data.test)
    assert not Path(".cache").exists()
    cli("score --probe", probe_folder, data.test)
    assert " 60 " in cli("cache").out  # the features and layers of 30 images
    cli("cache clear")
    assert not list(Path(".cache").iterdir())
    assert {"dinov2-small", "scal-small", "tau-moco-cifar10"} <= set(cli("zoo").out.split())


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("fit", 1, "tau-probe demo"),
        ("fit absent", 1, "absent does not exist"),
        ("fit . --scorer best", 1, "Unknown scorer"),
        ("fit . --alpha 5", 2, "between 0 and 1"),
        ("score .", 1, "no probe at probe"),
        ("train . --set epoch=3", 1, "Did you mean epochs"),
        ("train . --recipe huge", 1, "Unknown recipe"),
        ("scal . --strategy best", 1, "Unknown strategy"),
        ("compare .", 1, "no run in"),
    ],
)
def test_mistakes_get_one_message(line, code, message, cli):
    assert message in cli(line, code=code).err


def test_users_files_are_never_overwritten(cli, data, probe_folder):
    Path("mine").mkdir()
    Path("mine/labels.csv").write_text(text := "path,label\na.png,cat\n")
    assert "not a probe" in cli("fit --out mine", data.train, code=1).err
    said = cli("score --out mine/labels.csv --probe", probe_folder, data.test, code=1)
    assert "tau-probe labels" in said.err
    assert Path("mine/labels.csv").read_text() == text
    said = cli("score --out mine/labels.csv/x.csv --probe", probe_folder, data.test, code=1)
    assert "Cannot write" in said.err
    assert not Path(".cache").exists()  # It failed before embedding anything.
