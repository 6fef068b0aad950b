"""The review of an audit, from the command that `audit` prints to the fit that follows."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights, some_strays, tolerate, too_few_to_calibrate, uneven_flags
from label_sessions import BY_INITIAL, answered, reviewing, saved
from PIL import Image
from samples import clusters, files, picture, rows, write_rows

from tau_probe import Probe, TauProbeError, TauProbeWarning, audit, embed_pool
from tau_probe.core.files import file_hash
from tau_probe.serve.label import review, server

WRONG = "train/blue/b000.png,blue,wrong_label,0.9,red,"


@pytest.fixture
def train(data):
    shutil.copytree(data.test, "train")
    return {path.name: BY_INITIAL[path.name[0]] for path in files(data.test)}


@pytest.fixture
def label(cli, monkeypatch):
    """Runs a printed `label` command, with `person(session)` in place of the browser."""

    def run(said, person=lambda session: None):
        monkeypatch.setattr(server, "serve", lambda session, *_: person(session))
        return cli(said.partition("To go through them: tau-probe ")[2]).err

    return run


def chosen(question):
    return [card["image"] for card in question["cards"] if card["is_chosen"]]


def names(question, only_chosen=False):
    return [card["name"] for card in question["cards"] if card["is_chosen"] or not only_chosen]


def fitted(probe):
    sample = probe.detector.model.fitted_images.sample
    return {Path(path).name: label for path, label in zip(sample.paths, sample.labels, strict=True)}


@own_weights
@uneven_flags
def test_planted_mistakes_are_gone_from_the_fit(cli, label, data, probe_folder):
    shutil.copytree(data.pool, "train")
    truth = {path.name: BY_INITIAL[path.name[0]] for path in files("train")}
    for name, folder in (("red/r000", "blue"), ("green/g000", "red"), ("blue/b000", "green")):
        shutil.move(f"train/{name}.png", f"train/{folder}")
    shutil.copy("train/red/r001.png", "train/red/a-twin.png")
    shutil.copy("train/red/r002.png", "train/blue/a-lost-twin.png")
    Image.open("train/green/g001.png").resize((36, 30)).save("train/green/a-thumbnail.png")
    for number, folder in enumerate(("red", "blue")):
        picture("noise", np.random.default_rng(number)).save(f"train/{folder}/noise{number}.png")
    truth |= {"noise0.png": "_junk", "noise1.png": "_junk", "a-twin.png": "red"}
    asked = []

    def person(session):
        while question := session.state()["question"]:
            asked.extend(names(question))
            answered(session, truth[names(question, only_chosen=True)[0]], chosen(question))

    said = label(cli("audit train --backbone", probe_folder).err, person)
    assert len(asked) == len(set(asked)) < 25
    command = said.partition("Next: tau-probe ")[2]
    cli(command, "--keep-strays --backbone", probe_folder, warns="3 picked or reviewed images")
    del truth["r001.png"]  # Its twin, being the first of two equal files, stands for it.
    assert fitted(Probe.load("probe")) == truth


def test_an_image_is_asked_about_once_with_all_its_findings(train):
    others = [
        "train/green/g000.png,green,wrong_label,0.5,red,",
        "train/green/g000.png,green,stray,0.7,_junk,",
        "train/blue/b000.png,blue,stray,0.6,_junk,",
        "train/blue/b000.png,blue,leak,1,,elsewhere.png",
    ]
    session = reviewing("train", [WRONG, *others])
    ours, theirs = session.state()["question"]["cards"]
    assert ours["findings"] == (
        "It looks like red, not blue: 90% likely.",
        "It looks like no class: 0.60 on a scale from 0.5 to 1.",
        "The other set has it too: the same file.",
    )
    assert (theirs["name"], theirs["is_chosen"]) == ("elsewhere.png", None)
    assert answered(session, "")["question"]["suggested"] == "_junk"
    assert answered(session, "_junk")["question"] is None
    # Nor does a later audit's new finding bring either back.
    later = [
        f"train/{name}.png,,copy,0.9,,train/red/r000.png" for name in ("blue/b000", "green/g000")
    ]
    assert reviewing("train", later).state()["question"] is None
    assert saved() == train | {"b000.png": "", "g000.png": "_junk"}


def test_a_first_version_table_keeps_what_it_settled(train):
    table = [{"path": path, "label": path.parent.name, "reviewed": ""} for path in files("train")]
    table[0] |= {"reviewed": "wrong_label"}
    table[1] |= {"label": "", "reviewed": "copy"}
    write_rows("labels.csv", table)
    before = Path("labels.csv").read_bytes()
    session = reviewing("train", [WRONG, "train/blue/b001.png,blue,stray,0.7,_junk,"])
    assert (session.state()["question"], Path("labels.csv").read_bytes()) == (None, before)


def test_one_file_is_never_left_with_two_labels(train):
    shutil.copy("train/red/r000.png", "train/blue/twin.png")
    session = reviewing("train", ["train/blue/twin.png,blue,copy,1,red,train/red/r000.png"])
    question = session.state()["question"]
    assert (names(question), question["suggested"]) == (["r000.png", "twin.png"], None)
    with pytest.raises(TauProbeError, match="cannot keep two labels"):
        answered(session, None, question["members"], keep=True)
    with pytest.raises(TauProbeError, match="Choose one or more"):
        answered(session, "red", [])
    answered(session, None, question["members"][1:], keep=True)
    assert saved() == train | {"r000.png": "", "twin.png": "blue"}
    session.undo()
    assert saved() == train | {"twin.png": "blue"}


@pytest.mark.parametrize(("folder", "suggested"), [("blue", "red"), ("red", None)])
def test_a_slight_doubt_decides_only_between_copies_that_disagree(folder, suggested, train):
    shutil.copy("train/red/r000.png", twin := f"train/{folder}/twin.png")
    doubt = f"{twin},{folder},wrong_label,0.3,{suggested or 'green'},"
    question = reviewing("train", [f"train/red/r000.png,red,copy,1,,{twin}", doubt]).state()[
        "question"
    ]
    assert (names(question, only_chosen=True), question["suggested"]) == (["r000.png"], suggested)


def test_the_default_is_the_sharp_copy_and_not_the_large_one(train):
    sharp = picture("noise", np.random.default_rng(0))
    sharp.save("train/red/sharp.png")
    sharp.resize((12, 10)).resize((96, 80)).save("train/red/enlarged.png")
    session = reviewing("train", ["train/red/sharp.png,red,copy,0.9,,train/red/enlarged.png"])
    assert names(session.state()["question"], only_chosen=True) == ["sharp.png"]


def test_a_large_set_of_copies_is_asked_about_in_parts(train, monkeypatch):
    monkeypatch.setattr(review, "_MAX_OPEN", 2)
    twins = [shutil.copy("train/red/r000.png", f"train/red/twin{n}.png") for n in range(5)]
    session = reviewing("train", [f"{twin},red,copy,1,,train/red/r000.png" for twin in twins])
    shown = []
    while question := session.state()["question"]:
        shown.append(len(question["cards"]))
        answered(session, None, chosen(question), keep=True)
    assert (shown, saved()) == ([3, 3, 2], train | {Path(twin).name: "" for twin in twins})


@own_weights
@too_few_to_calibrate
def test_copies_in_an_unlabelled_set_are_dropped(data, probe_folder):
    shutil.copytree(data.pool / "red", "good")
    shutil.copy("good/r001.png", "good/twin.png")
    Image.open("good/r002.png").resize((24, 20)).save("good/small.png")
    findings = ["good/r001.png,,copy,1,,good/twin.png", "good/small.png,,copy,0.9,,good/r002.png"]
    session = reviewing("good", [*findings, "good/r003.png,,stray,0.6,_junk,"])
    while question := session.state()["question"]:
        answered(session, None, chosen(question), keep=True)
    with pytest.warns(TauProbeWarning, match="2 picked or reviewed images"):
        probe = Probe.fit("labels.csv", backbone=probe_folder, scorer="knn", keep_strays=True)
    assert fitted(probe).keys() == {p.name for p in files("good")} - {"r001.png", "small.png"}


def test_an_unlabelled_pool_does_not_join_a_table_of_classes(train, data):
    write_rows("labels.csv", [{"path": "train/blue/b000.png", "label": "blue"}])
    shutil.copytree(data.novel / "noise", "pool")
    answered(reviewing("pool", ["pool/n000.png,,stray,0.6,_junk,"]), None, keep=True)
    assert [bool(row["label"] or row["picked"]) for row in rows("labels.csv")] == [True, True]


def test_the_audited_set_joins_a_table_that_has_rows(train, data):
    shutil.copy("train/red/r001.png", "moved.png")
    earlier = {files(data.novel)[0]: "noise", "train/red/r000.png": "green", "moved.png": "green"}
    table = [{"path": p, "label": name, "hash": file_hash(p)} for p, name in earlier.items()]
    write_rows("labels.csv", [*table, {"path": "train/red/r002.png"}])
    with pytest.warns(TauProbeWarning, match="2 images keep their label"):
        answered(reviewing("train", [WRONG]), "red")
    del train["r001.png"]
    expected = {Path(path).name: name for path, name in earlier.items()} | {"b000.png": "red"}
    assert (saved(), len(rows("labels.csv"))) == (train | expected, 31)


@tolerate(".* has folders within folders")
def test_labels_that_were_not_audited_are_not_copied(train):
    with pytest.raises(TauProbeError, match="not those that were audited"):
        reviewing(".", [WRONG])
    assert not Path("labels.csv").exists()
    write_rows("labels.csv", [{"path": "train/blue/b000.png", "label": "blue"}])
    answered(reviewing("."), "red")
    assert saved() == {"b000.png": "red"}


def test_the_other_set_of_a_leak_stays_out_of_the_table(train):
    Path("test/blue").mkdir(parents=True)
    shutil.copy("train/blue/b000.png", "test/blue/leaked.png")
    reviewing(["train", "test"], ["train/blue/b000.png,blue,leak,1,,test/blue/leaked.png"])
    assert saved() == train


@pytest.mark.parametrize("table", ["mine.csv", "labels.csv"])
def test_a_path_under_two_labels(table, train):
    listed = [{"path": path, "label": path.parent.name, "note": ""} for path in files("train")]
    write_rows(table, [*listed, listed[0] | {"label": "red", "note": "second"}])
    session = reviewing(table, ["train/blue/b000.png,blue,conflict,1,red,"])
    assert session.state()["question"]["cards"][0]["labels"] == ("blue", "red")
    with pytest.raises(TauProbeError, match="cannot keep two labels"):
        answered(session, None, keep=True)
    answered(session, "green")
    assert session.undo()["question"]["cards"][0]["labels"] == ("blue", "red")
    assert answered(session, "red")["question"] is None
    assert (saved(), len(rows("labels.csv"))) == (train | {"b000.png": "red"}, 30)
    assert rows("labels.csv")[0]["note"] == "second"


@some_strays
@tolerate("Strays were not looked for")
@pytest.mark.parametrize("data_is", ["two folders", "a table with a root", "embeddings"])
def test_the_command_that_audit_prints_runs(data_is, cli, label, train, probe_folder):
    Path("-b 2").mkdir()
    shutil.move("train/red", "-b 2")
    shutil.copy("-b 2/red/r000.png", "-b 2/red/twin.png")
    folders = ["train", "./-b 2"]
    if data_is == "a table with a root":
        Path("lists").mkdir()
        write_rows("lists/a.csv", [{"path": p, "label": p.parent.name} for p in files(".")])
        folders = ["lists/a.csv", "--root", ".", "--out", "lists/audit.csv"]
    elif data_is == "embeddings":
        embed_pool(folders, "all.npz", backbone=probe_folder)
        folders = ["all.npz"]
    said = label(cli("audit", shlex.join(folders), "--backbone", probe_folder).err)
    assert "Added 31 audited images" in said
    assert saved() == train | {"twin.png": "red"}


@tolerate(".* have features but no file to read")
def test_no_review_is_offered_for_features_alone(cli):
    known = clusters(20, seed=0)
    labels = ["c1", *known.labels[1:]]
    np.savez("bare.npz", features=known.features.numpy(), labels=labels)
    assert audit("bare.npz").findings
    assert "To go through" not in cli("audit bare.npz").err
