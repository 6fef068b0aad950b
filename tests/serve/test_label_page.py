"""The labelling page: its server through a test client, and the whole of it in Chromium."""

import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights, tolerate
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from samples import COMMAND, files, rows, write_rows

from tau_probe import Probe, TauProbeError, embed_pool
from tau_probe.core.labels import StoredName
from tau_probe.labels.table import LabelTable
from tau_probe.serve.label.server import application
from tau_probe.serve.label.session import Session
from tau_probe.serve.label.startup import open_loop, open_review
from tau_probe.serve.listener import listening

BY_INITIAL = {"b": "blue", "g": "green", "r": "red"}


@pytest.fixture(scope="module")
def stored(data, backbone, tmp_path_factory):
    features = tmp_path_factory.mktemp("stored") / "pool.npz"
    embed_pool(data.pool, features, backbone=backbone)
    return features


def started(pool, classes=(), **options):
    table = LabelTable("labels.csv")
    return Session(open_loop(pool, table, **options), table, list(classes))


def answered(session, label, others=()):
    return session.answer(session.state()["question"]["image"], label, list(others))


def saved():
    return {Path(row["path"]).name: row["label"] for row in rows("labels.csv")}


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
    assert (again.state()["labels"], again.state()["left"]) == (14, 76)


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
    for path in ("image/1", "image/-1", "image/labels.csv", "server.py", "..%2fauditing.py"):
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


@tolerate(".* has folders within folders")
def test_a_review_corrects_a_copy_of_the_labels_and_resumes(data):
    shutil.copytree(data.test, "train")
    shutil.move("train/red/r000.png", "train/blue")
    shutil.copy("train/red/r001.png", "train/red/twin.png")
    Path("audit.csv").write_text(
        "path,label,issue,severity,suggested,related\n"
        "train/blue/r000.png,blue,wrong_label,0.9,red,\n"
        "train/green/g000.png,green,stray,0.6,_junk,\n"
        "train/red/twin.png,red,copy,1,,train/red/r001.png\n"
    )

    def reviewing(pool="train"):
        table = LabelTable("labels.csv")
        return Session(open_review("audit.csv", pool, table)[0], table, [])

    with pytest.raises(TauProbeError, match="not those that were audited"):
        reviewing(".")
    session = reviewing()
    answered(session, session.state()["question"]["suggested"])
    answered(session, "green")
    session = reviewing()
    assert session.state()["left"] == 1
    assert session.picture(session.state()["question"]["related"], 64)
    assert answered(session, "")["question"] is None
    expected = {path.name: BY_INITIAL[path.name[0]] for path in files(data.test)}
    assert saved() == expected | {"twin.png": ""}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_until_it_is_killed(stored):
    command = [
        *COMMAND,
        "label",
        stored,
        "--classes",
        "blue,green,red",
        "--budget",
        "12",
        "--no-open",
    ]
    server, errors = subprocess.Popen(command, stdout=subprocess.PIPE, text=True), []
    with server, sync_playwright() as playwright:
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(server.stdout.readline().strip())

            def press(key, labels):
                page.keyboard.press(key)
                expect(page.locator("#saved")).to_contain_text(f"{labels} labels", timeout=60_000)
                page.wait_for_selector("body:not(.busy)")

            page.wait_for_selector("#stage img")
            page.keyboard.type("n<b>new")
            press("Enter", 1)
            assert page.locator("#classes span").all_inner_texts()[-1] == "<b>new"
            press("u", 0)
            assert page.locator("#classes button").count() == 3
            for count in range(1, 13):
                press(str("bgr".index(page.inner_text("#caption")[0]) + 1), count)
            expect(page.locator("#accuracy")).to_contain_text("%", timeout=60_000)
            press("Enter", 13)
            page.keyboard.press("g")
            page.locator("#stage button").nth(23).click()
            press("j", 36)
        finally:
            server.kill()
        server.wait()
        page.keyboard.press("1")
        expect(page.locator("#message")).to_contain_text("has stopped")
    labels = [(name[0], label[0]) for name, label in saved().items()]
    assert all(truth == given for truth, given in labels[:13])
    assert ([given for _, given in labels[13:]], errors) == (["_"] * 23, [])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_groups_in_a_browser(data, probe_folder):
    cells = {"novelty": 1, "p_value": 0.01, "verdict": "shifted", "group": 1, "label": "blue"}
    write_rows("d.csv", [{"path": path, **cells, "confidence": 1} for path in files(data.test)[:5]])
    command = [*COMMAND, "label", "--review", "d.csv", "--probe", probe_folder, "--no-open"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with server, sync_playwright() as playwright:
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(server.stdout.readline().strip())
            page.locator("#stage button").first.click()
            page.keyboard.press("g")
            expect(page.locator("body:not(.busy) #stage [aria-pressed=true]")).to_have_count(1)
            page.keyboard.press("j")
            expect(page.locator("body:not(.busy) #stage button")).to_have_count(4)
            page.keyboard.press("Enter")
            expect(page.locator("#stage")).to_contain_text("The review is done")
        finally:
            server.send_signal(signal.SIGINT)
        assert "Next: tau-probe update labels.csv --probe" in server.communicate()[1]
    assert sorted(saved().values()) == ["_junk", "blue", "blue", "blue", "blue"]
