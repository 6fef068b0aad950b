"""`diagnose` on images, its review, and the probes that it must take."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights, some_strays, uneven_flags
from PIL import Image
from samples import clusters, files, rows, write_rows

from tau_probe import Probe, TauProbeError, diagnose
from tau_probe.core.files import file_hash
from tau_probe.jobs.next_command import update_advice
from tau_probe.labels.table import LabelTable
from tau_probe.serve.label import group_review
from tau_probe.serve.label.session import Session
from tau_probe.serve.label.startup import open_review

FROZEN = Path(__file__).parents[1] / "frozen"


def review(pool=None, **options):
    table = LabelTable("labels.csv")
    return Session(open_review("diagnosis.csv", pool, table, **options)[0], table, [])


@some_strays
@uneven_flags
def test_the_loop_from_a_diagnosis_to_a_new_class(cli, data, probe_folder, probe):
    shutil.copytree(probe_folder, "my probe")
    shutil.copytree(data.novel, "the pool")
    shutil.copytree(data.test, "the pool/old")
    Path("the pool/empty.png").touch()
    said = cli("diagnose 'the pool' --probe 'my probe' --precision fp32").err
    assert "New: group 1 (20 images, nearest" in said
    command = shlex.split(said.splitlines()[-1].removeprefix("Next: tau-probe"))
    assert command == ["label", "the pool", "--review", "diagnosis.csv", "--probe", "my probe"]
    table = rows("diagnosis.csv")
    assert ",".join(table[0]) == "path,novelty,p_value,verdict,group,label,confidence,error"
    assert [row["verdict"] for row in table if "empty" in row["path"]] == [""]
    assert "only a probe's predictions" in cli("fit diagnosis.csv", code=1).err

    session = review(["the pool"], probe=probe)
    asked = session.state()["question"]
    assert (len(asked["members"]), asked["suggested"]) == (20, None)
    session.answer(asked["image"], "noise", asked["members"])
    assert {(row["label"], row["picked"]) for row in rows("labels.csv")} == {("noise", "diagnose")}
    advice = update_advice(Probe.load("my probe"), "labels.csv", None)
    assert "in 4 classes" in cli(advice.removeprefix("Next: tau-probe"), "--precision fp32").err
    again = json.loads(cli("diagnose 'the pool' --probe 'my probe' --precision fp32 --json").out)
    assert (again["fitted"], again["needs_labels"]) == (20, False)
    assert again["next"] == "tau-probe score 'the pool' --probe 'my probe'"


@some_strays
@uneven_flags
def test_the_cause_of_a_shift_is_named(data):
    Path("dark").mkdir()
    for path in files(data.test):
        Image.open(path).point(lambda level: 0.6 * level).save(Path("dark", path.name))
    known, pool = clusters(20, seed=0, width=64), clusters(10, seed=1, width=64)
    known.paths, pool.paths = ([*map(str, files(each))] for each in (data.train, "dark"))
    known.hashes = list(map(file_hash, known.paths))
    pool.features += 2
    found = diagnose(Probe.fit_features(known), pool, report="r.html")
    assert (found.shifted, found.causes) == (True, ["underexposure"])
    assert "They show underexposure." in found.lines()[1]
    assert "no picture" not in Path("r.html").read_text()


def test_a_group_is_settled_in_parts_and_only_as_far_as_it_is_shown(data, monkeypatch):
    monkeypatch.setattr(group_review, "_MAX_SHOWN", 6)
    paths, blank = files(data.test), {"novelty": 1, "p_value": 0.01, "confidence": 1}
    kinds = [("shifted", 10, "blue")] * 10 + [("new", 2, "red")] * 10 + [("known", "", "red")] * 10
    cells = [dict(zip(("verdict", "group", "label"), kind, strict=True)) for kind in kinds]
    write_rows(
        "diagnosis.csv", [{"path": p} | blank | c for p, c in zip(paths, cells, strict=True)]
    )
    write_rows("pool.csv", [{"path": path, "group": f"site {path.name[0]}"} for path in paths])
    session = review("pool.csv")
    first, *others = session.state()["question"]["members"]
    with pytest.raises(TauProbeError, match="Choose one or more"):
        session.answer(first, "green", [])
    assert session.answer(first, "green", others[:3])["question"]["members"] == (first, *others[3:])
    assert session.undo()["question"]["members"] == (first, *others)
    assert rows("labels.csv") == []
    asked = session.answer(first, "green", [first, *others])["question"]
    assert (asked["suggested"], asked["reason"][:23]) == ("blue", "Group 10, of 10 images,")
    assert [(row["label"], row["group"]) for row in rows("labels.csv")] == [("green", "site g")] * 6
    assert session.answer(asked["image"], None, [])["question"] is None
    # After a restart, and with no pool, the skipped group is left. It may belong with no class.
    asked = (session := review()).state()["question"]
    assert session.answer(asked["image"], "", asked["members"])["question"] is None
    assert len(rows("labels.csv")) == 12


def test_no_labels_are_overwritten(cli, data, probe_folder):
    write_rows("labels.csv", [{"path": files(data.test)[0], "label": "blue"}])
    said = cli("diagnose --out labels.csv --probe", probe_folder, data.test, code=1).err
    assert "holds labels" in said
    assert "Give the POOL" in cli("label", code=2).err


@own_weights
def test_an_inspection_probe_keeps_its_own_flags(data, backbone):
    probe = Probe.fit(data.pool / "red", backbone=backbone, inspect=True, image_size=32)
    Path("parts").mkdir()
    for path in files(data.test / "red"):
        pixels = np.array(Image.open(path))
        pixels[10:18, 10:18] = 255
        Image.fromarray(pixels).save(Path("parts", path.name))
    found = diagnose(probe, "parts")
    assert found.p_value == pytest.approx(probe.score("parts").p_value)
    assert set(found.verdict) == {"new"}


@pytest.mark.parametrize("folder", ["v1/probe", "v2/probe", "v2/guard", "v3/probe"])
def test_stored_probes(folder):
    probe = Probe.load(FROZEN / folder, precision="fp32", alpha=0.2)
    pool = FROZEN / (f"{folder[:2]}/queries.npz" if probe.encoder is None else "v1/query-noise.png")
    found = diagnose(probe, pool, report="r.html")
    assert [verdict != "known" for verdict in found.verdict] == list(found.p_value <= 0.2)
    assert ((found.p_value > 0) & (found.p_value <= 1)).all()
