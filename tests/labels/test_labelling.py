"""Each format out and back. The exports here are written as each tool documents them."""

import json
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree as ET

import pytest
from expected import class_of_one, own_weights, too_few_to_calibrate
from samples import files, fill_in, rows, write_rows

from tau_probe import Probe, TauProbeError, merge_labels, select

BY_INITIAL = {"b": "blue", "g": "green", "r": "red"}


def truth(copy_name):
    return BY_INITIAL[copy_name.rsplit("_", 1)[1][0]]


def label_studio_json(folder):
    tasks = json.loads((folder / "tasks.json").read_text())
    choices = [c.get("value") for c in ET.parse(folder / "config.xml").iter("Choice")]
    assert choices == ["blue", "green", "red", "_junk"]
    for task in tasks:
        name = task["data"]["image"]
        assert Path(name.removeprefix("/data/local-files/?d=")).exists()
        assert task["predictions"][0]["result"][0]["value"]["choices"] == [truth(name)]
        task["annotations"] = [{"result": [{"value": {"choices": [truth(name)]}}]}]
    Path("export.json").write_text(json.dumps(tasks))
    return "export.json"


def label_studio_csv_of_uploads(folder):
    names = [path.name for path in (folder / "images").iterdir()]
    write_rows(
        "export.csv", [{"image": f"/data/upload/1/0a1b2c3d-{n}", "label": truth(n)} for n in names]
    )
    return "export.csv"


def cvat_zip(folder):
    root = ET.Element("annotations")
    assert not (folder / "suggestions.zip").exists()
    for path in (folder / "images").iterdir():
        ET.SubElement(ET.SubElement(root, "image", name=path.name), "tag", label=truth(path.name))
    with zipfile.ZipFile("export.zip", "w") as archive:
        archive.writestr("annotations.xml", ET.tostring(root))
    return "export.zip"


def fiftyone(folder):
    stored = json.loads((folder / "labels.json").read_text())
    assert set(stored["labels"]) == {path.stem for path in (folder / "data").iterdir()}
    stored["labels"] = {key: stored["classes"].index(truth(key)) for key in stored["labels"]}
    (folder / "labels.json").write_text(json.dumps(stored))
    return folder


def imagefolder(folder):
    table = rows(folder / "metadata.csv")
    write_rows(
        folder / "metadata.csv", [{**row, "label": truth(row["file_name"])} for row in table]
    )
    return folder


def sorted_by_hand(folder):
    for path in list(folder.iterdir()):
        (folder / truth(path.name)).mkdir(exist_ok=True)
        path.rename(folder / truth(path.name) / path.name)
    return folder


@pytest.mark.parametrize(
    ("format", "label"),
    [
        ("label-studio", label_studio_json),
        ("label-studio", label_studio_csv_of_uploads),
        ("cvat", cvat_zip),
        ("fiftyone", fiftyone),
        ("imagefolder", imagefolder),
        ("folder", sorted_by_hand),
    ],
)
def test_round_trip(format, label, probe, data):
    picks = select(data.pool, 6, probe=probe, out="batch", format=format, random_share=0.5).picks
    assert merge_labels(label(Path("batch")), data.pool).added == 6
    found = {(str(Path(r["path"]).resolve()), r["label"], r["picked"]) for r in rows("labels.csv")}
    assert found == {(p.path, Path(p.path).parent.name, p.picked) for p in picks}
    with pytest.raises(TauProbeError, match="may hold labels"):
        select(data.pool, 6, probe=probe, out="batch", format=format)


@class_of_one
@too_few_to_calibrate
@class_of_one
@own_weights
def test_two_rounds_from_a_cold_start(cli, data, backbone):
    cli("select", data.pool, f"--budget 9 --backbone {backbone}")
    for _ in range(2):
        fill_in("selected.csv")
        assert "holds labels" in cli("select", data.pool, "--budget 9", code=1).err
        cli("labels selected.csv --pool", data.pool)
        cli(f"fit labels.csv --backbone {backbone}", warns=r"cannot calibrate\. Label 1[57] more")
        Path("selected.csv").unlink()
        assert "By suggested label" in cli("select", data.pool, "--budget 9").err
    assert len({row["path"] for row in rows("labels.csv") + rows("selected.csv")}) == 27
    assert Probe.load("probe").info()["images"] == 18


def test_earlier_labels_stand_and_the_rest_is_listed(data):
    shutil.copytree(data.test, "pool")
    shutil.copy(files(data.pool)[0], "pool/red/b001.png")
    Path("labels.csv").write_text("path,label,note\npool/red/r000.png,red,checked\n")
    answers = "r000.png,blue\nr001.png,red\nr002.png,\nb001.png,blue\nzzz.png,red\n"
    answers += "g000.png,red\ng000.png,green\n"
    Path("export.csv").write_text("path,label\n" + answers)
    merge = merge_labels("export.csv", "pool")
    assert [(r["label"], r["note"]) for r in rows("labels.csv")] == [
        ("red", "checked"),
        ("red", ""),
    ]
    assert (len(merge.conflicts), merge.skipped) == (2, ["r002.png"])
    assert [name.split()[0] for name in merge.unmatched] == ["b001.png", "zzz.png"]


def test_an_image_renamed_since_is_found_by_content(probe, data):
    shutil.copytree(data.test, "pool")
    (pick,) = select("pool", 1, probe=probe, out="selected.csv").picks
    fill_in("selected.csv")
    Path(pick.path).rename("pool/moved.png")
    merge_labels("selected.csv", "pool")
    assert rows("labels.csv")[0]["path"] == "pool/moved.png"
