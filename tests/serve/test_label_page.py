"""The labelling loop's session and server, without a browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights
from fastapi.testclient import TestClient
from filelock import FileLock
from label_sessions import BY_INITIAL, answered, saved, started
from PIL import Image
from samples import files, rows, write_rows

from tau_probe import Probe, TauProbeError
from tau_probe.core.labels import StoredName
from tau_probe.labels.table import LabelTable
from tau_probe.serve.label import session as session_module
from tau_probe.serve.label.server import application
from tau_probe.serve.label.session import Session
from tau_probe.serve.label.startup import open_review
from tau_probe.serve.listener import listening


def test_the_loop_learns_and_a_restart_resumes(stored):
    session, asked = started(stored, budget=6), []
    for _ in range(14):
        asked.append(session.state()["question"])
        state = answered(session, BY_INITIAL[asked[-1]["name"][0]])
        assert len(saved()) == len(asked)
    assert state["round"] == 3
    assert [each["suggested"] for each in asked[-2:]] == list(saved().values())[-2:]
    assert {row["picked"] for row in rows("labels.csv")} == {"auto", "random"}
    assert session.accuracy()["value"] > 0.7
    again = started(stored, budget=200)
    assert (again.state()["labels"], again.state()["progress"]["left"]) == (14, 76)


def test_undo_skip_and_spelling(stored):
    Path("labels.csv").write_text("path,label,note\n")
    session = started(stored, ["Red"], budget=2)
    first = session.state()["question"]
    answered(session, " red ", session.look_alikes(first["image"])[:5])
    assert {name[0] for name in saved()} == {first["name"][0]}
    assert list(saved().values()) == ["Red"] * 6
    skipped = session.state()["question"]
    assert answered(session, None)["question"] != skipped
    assert session.undo()["question"] == skipped
    assert (session.undo()["question"], saved()) == (first, {})
    with pytest.raises(TauProbeError, match="another tab"):
        session.answer(first["image"] + 1, "Red", [])
    for name in (" ", "a\tb", "#N/A"):
        with pytest.raises(TauProbeError):
            answered(session, name)
    assert session.state()["classes"] == [["Red", 0]]


def test_a_probe_and_labels_outside_the_pool_count(probe, data):
    write_rows("labels.csv", [{"path": p, "label": "noise"} for p in files(data.novel)[:10]])
    pool = [*files(data.novel)[10:12], files(data.test)[0], files(data.train)[0]]
    session, guesses = started(pool, probe=probe), []
    while question := session.state()["question"]:
        guesses.append(question["suggested"])
        answered(session, None)
    assert sorted(guesses) == ["blue", "noise", "noise"]


def test_the_server_answers_only_its_own_page(probe):
    Path("pool").mkdir()
    Image.fromarray(np.arange(1600, dtype=np.uint16).reshape(40, 40)).save("pool/deep.tif")
    app = application(started("pool", probe=probe), "token")
    client = TestClient(app, "http://127.0.0.1:8000")
    Path("shown.jpg").write_bytes(client.get("/token/image/0").content)
    assert np.ptp(Image.open("shown.jpg")) > 80
    body = {"image": client.get("/token/state").json()["question"]["image"], "label": "a"}
    for path, headers in (
        ("/answer", {}),
        ("/other/answer", {}),
        ("/token/answer", {"Host": "example.com"}),
        ("/token/answer", {"Origin": "http://example.com"}),
        ("/token/answer", {"Origin": "http://127.0.0.1:8001"}),
    ):
        assert client.post(path, json=body, headers=headers).status_code == 403
    for path in ("image/1", "image/-1", "image/labels.csv", "server.py", "..%2fserver.py"):
        assert client.get(f"/token/{path}").is_client_error
    for wrong in ({"others": [-1]}, {"label": "a" * 100_000}):
        assert client.post("/token/answer", json=body | wrong).is_client_error
    assert not Path("labels.csv").exists()
    assert client.post("/token/answer", json=body).json()["question"] is None


@own_weights
def test_an_older_probes_classes_are_those_of_the_table(stored, data):
    names = [StoredName(name) for name in ("1.0", "2.0", "a|b") for _ in range(30)]
    older = Probe.fit(stored, names, scorer="knn", keep_strays=True)
    session = started(data.novel, probe=older, budget=2)
    answered(session, "1")
    state = answered(session, "2")
    assert state["classes"] == [["1", 1], ["2", 1]]
    assert state["question"]["suggested"] in ("1", "2", "a|b")


def test_a_port_in_use():
    with listening(0) as taken, pytest.raises(TauProbeError, match="Cannot use port"):
        listening(taken.getsockname()[1])


def test_groups_reach_the_label_table(probe, data):
    groups = {str(path): f"subject {n // 3}" for n, path in enumerate(files(data.test))}
    write_rows("pool.csv", [{"path": path, "group": group} for path, group in groups.items()])
    earlier, regrouped = list(groups)[:2]
    Path("labels.csv").write_text(f"path,label,group\n{earlier},blue,\n{regrouped},blue,mine\n")
    session = started("pool.csv", probe=probe)
    answered(session, "red", session.look_alikes(session.state()["question"]["image"])[:2])
    found = {row.path: row.group for row in LabelTable("labels.csv").rows()}
    assert len(found) == 5
    assert found == {path: groups[path] for path in found} | {regrouped: "mine"}
    session.undo()
    assert len(saved()) == 2


@pytest.mark.parametrize("table_exists", [False, True])
def test_groups_survive_a_review(table_exists, data):
    first, second, third = files(data.test)[:3]
    groups = {first: "p1", second: "p2", third: "p3"}
    write_rows("train.csv", [{"path": p, "label": "blue", "group": g} for p, g in groups.items()])
    write_rows("audit.csv", [{"path": first, "label": "blue", "issue": "wrong_label"}])
    if table_exists:
        write_rows("labels.csv", [{"path": p, "label": "blue"} for p in (second, third)])
    table = LabelTable("labels.csv")
    answered(Session(open_review("audit.csv", "train.csv", table)[0], table, []), "red")
    found = sorted((row["group"], row["label"]) for row in rows("labels.csv"))
    assert found == [("p1", "red"), ("p2", "blue"), ("p3", "blue")]


def test_other_columns_reach_the_table_from_the_page_and_a_review(probe, data):
    paths = files(data.test)[:3]
    write_rows("pool.csv", [{"path": path, "label": "1.0", "Site": path.stem} for path in paths])
    session = started("pool.csv", probe=probe)
    answered(session, "blue")
    answered(session, "blue")
    session.undo()
    (row,) = rows("labels.csv")
    assert row["Site"] == Path(row["path"]).stem
    Path("issues.csv").write_text(f"path,label,issue\n{paths[0]},1.0,stray\n")
    table = LabelTable("reviewed.csv")
    answered(Session(open_review("issues.csv", "pool.csv", table)[0], table, []), "2")
    found = [(row["Site"], row["label"]) for row in rows("reviewed.csv")]
    assert found == [("b000", "2"), ("b001", "1"), ("b002", "1")]


def test_a_second_server_on_one_table_is_refused(cli, stored):
    with LabelTable("labels.csv").reserved():
        assert "Another `tau-probe label` is running" in cli("label --no-open", stored, code=1).err
        with LabelTable("other.csv").reserved():
            pass
    with LabelTable("labels.csv").reserved():
        pass


def test_an_answer_never_replaces_one_that_another_program_gave(stored):
    first, second = started(stored), started(stored)
    asked = second.state()["question"]
    alike = second.look_alikes(asked["image"])[0]
    assert first.state()["question"] == asked
    answered(first, "mine", [alike])
    with pytest.raises(TauProbeError, match="another tab or program"):
        second.answer(asked["image"], "theirs", [])
    answered(second, "theirs", [alike])
    for session in [first, second] * 9:
        answered(session, "later")
    assert list(saved().values()) == ["mine", "mine", "theirs", *["later"] * 18]


def test_a_read_only_table_is_refused_at_the_start(cli, stored):
    Path("labels.csv").write_text("path,label\n")
    Path("labels.csv").chmod(0o444)
    assert "labels.csv is read-only" in cli("label --no-open", stored, code=1).err


def test_a_failed_save_changes_nothing(stored, monkeypatch):
    monkeypatch.setattr(session_module, "_WAIT", 0.01)
    session = started(stored, ["a"])
    before = answered(session, "a") | {"step": None}
    Path("labels.csv").chmod(0o640)
    attempts = (
        lambda: answered(session, "a"),
        lambda: session.rename_class("a", "b"),
        session.undo,
    )

    def held_open(*_):  # as Windows refuses while a spreadsheet has the file
        raise PermissionError(13, "Permission denied")

    for attempt in attempts:
        with FileLock(".labels.csv.lock"), pytest.raises(TauProbeError, match="is locked"):
            attempt()
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", held_open)
            with pytest.raises(TauProbeError, match=r"Cannot write .*: Permission denied"):
                attempt()
        assert session.state().items() <= before.items()
    assert answered(session, "a")["labels"] == 2
    assert Path("labels.csv").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("mended", ["Tulp", "tulip"])
@pytest.mark.parametrize("is_running", [True, False])
def test_a_name_that_is_mended_in_the_table_keeps_its_key(mended, is_running, stored):
    session = started(stored, ["tulp", "rose"])
    answered(session, "rose")
    image = answered(session, "tulp")["question"]["image"]
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("tulp", mended))
    if not is_running:
        session = started(stored, ["tulp", "rose"])
        image = session.state()["question"]["image"]
    session.answer(image, "tulp", [])
    assert list(saved().values()) == ["rose", mended, mended]
    assert started(stored, ["tulp", "rose"]).state()["classes"] == [[mended, 2], ["rose", 1]]


def test_keys_last_through_a_merge_and_a_restart(stored):
    session = started(stored, ["a", "b", "c", "unused"])
    for name in "cba":
        answered(session, name)
    with pytest.raises(TauProbeError, match="is a class already"):
        session.rename_class("b", "C")
    with pytest.raises(TauProbeError, match="has labels"):
        session.rename_class("b", "")
    keys = [["a", 1], None, ["c", 2], ["unused", 0]]
    assert session.rename_class("b", "C", merge=True)["classes"] == keys
    for given in ([], ["a", "b", "c", "unused"]):
        assert started(stored, given).state()["classes"] == keys
    assert [name for name, _ in started(stored, ["c"]).state()["classes"]] == ["c", "a", "unused"]
    Path(".labels.csv.classes.json").write_text('{"slots": 3')
    assert started(stored).state()["classes"] == [["c", 2], ["a", 1]]


def test_undoing_a_rename_cannot_leave_one_class_in_two_cases(stored):
    session = started(stored)
    answered(session, "rose")
    step = session.rename_class("rose", "Rose")["step"]
    answered(session, "Rose")
    with pytest.raises(TauProbeError, match="differ only in case"):
        session.undo(step)
    assert list(saved().values()) == ["Rose", "Rose"]


def test_a_class_of_the_probes_own_images_is_not_renamed(probe, data):
    with pytest.raises(TauProbeError, match="would keep that name"):
        started(files(data.test)[:3], probe=probe).rename_class("red", "crimson")


def test_the_gallery_holds_the_whole_table_and_says_when_a_twin_follows(stored, data):
    outside = [shutil.copy(files(data.test)[0], name) for name in ("a.png", "twin.png")]
    write_rows(
        "labels.csv", [{"path": p, "label": "x"} for p in [*files(data.pool)[:70], *outside]]
    )
    session = started(stored)
    first, second = (session.shelf("labelled", "x", start) for start in (0, 60))
    assert (first["total"], len(first["images"]), len(second["images"])) == (72, 60, 12)
    twin = first["images"][0]["image"]
    assert session.picture(session.path_of(twin), 64)
    state = session.relabel([twin], "y")
    assert state["notice"].startswith("a.png got this label too")
    assert [each["label"] for each in state["recent"]] == ["y", "y"]
    assert session.undo()["classes"][0] == ["x", 72]


def test_an_image_that_was_taken_out_is_not_asked_about(stored):
    session = started(stored, budget=200)
    image = session.state()["question"]["image"]
    answered(session, "a")
    session.relabel([image], "")
    again = started(stored, budget=200)
    asked = []
    while question := again.state()["question"]:
        asked.append(question["image"])
        again.answer(question["image"], None, [])
    assert sorted([*asked, image]) == list(range(90))
