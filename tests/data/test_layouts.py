"""Data sets as they are downloaded: their labels, or a message that says what to pass."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights
from PIL import Image
from samples import encoded, files, write_rows

from tau_probe import Probe, TauProbeError, TauProbeWarning, embed_pool
from tau_probe.data import files as listing
from tau_probe.data.datasets.inspection_sets import inspection_set, training_part
from tau_probe.data.fetch import content_hash
from tau_probe.data.sources import Source
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader

PNG = encoded(Image.new("RGB", (8, 8)))


def write(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(PNG)


def labels(data, **options):
    return {Path(i.path).name: i.label for i in Source(data, labelled=True, **options)}


@pytest.mark.parametrize(
    ("folders", "advice"),
    [
        ("training_set/cat test_set/cat", "Fit on set/training_set,"),
        ("seg_train/seg_train/cat seg_test/seg_test/cat", "Fit on set/seg_train/seg_train,"),
        ("train2017 val2017", "Fit on set/train2017,"),
        ("train/good test/good test/crack ground_truth/crack", "Fit on set/train,"),
        ("images/train/cat images/val/cat", "Fit on set/images/train,"),
        ("train/images train/masks valid/images", "Fit on set/train/images,"),
        ("cat/train cat/test dog/train dog/test", "If cat, dog are classes"),
        ("test/cat val/cat", "None is for training"),
        ("images masks", "Pass set/images"),
        ("JPEGImages SegmentationClass", "Pass set/JPEGImages"),
    ],
)
def test_a_root_is_refused_with_the_folder_to_pass(folders, advice):
    write(*(f"set/{folder}/0.png" for folder in folders.split()))
    with pytest.raises(TauProbeError, match=advice):
        labels("set")
    assert Source("set", labelled=False).count() == len(folders.split())


def test_other_roots():
    write("yolo/images/0.png", "yolo/labels/0.txt", "set/train/a/0.png", "set/test/a/0.png")
    write("hub/data/train-00000-of-00001.parquet", "hub/data/test-00000-of-00001.parquet")
    for data, advice in {
        "yolo": "Pass yolo/images",
        "hub": r"such as hub/data/train\*",
        shutil.make_archive("set", "zip", "set"): "fit on its folder train",
    }.items():
        with pytest.raises(TauProbeError, match=advice):
            labels(data)


def test_classes_that_only_sound_like_splits():
    names = ["train", "bus", "test_tube", "oval", "blood_test", "freight_train", "mask"]
    write(*(f"set/{name}/images/{name}.png" for name in names))
    assert sorted(labels("set").values()) == sorted(names)


def test_nested_classes_say_which_level_counts():
    write("set/animals/cats/0.png", "set/animals/dogs/1.png", "set/plants/roses/2.png")
    with pytest.warns(
        TauProbeWarning, match="first level, so animals/cats is of the class 'animals'"
    ):
        assert set(labels("set").values()) == {"animals", "plants"}
    with pytest.warns(TauProbeWarning, match="innermost level"):
        assert len(set(labels(shutil.make_archive("set", "zip", "set")).values())) == 3


def test_cvats_imagenet_export():
    write("set/cat/0.png", "set/no_label/1.png")
    for data in ("set", shutil.make_archive("set", "zip", "set")):
        assert sorted(labels(data).values(), key=bool) == [None, "cat"]


def test_one_hot_columns():
    write("a.png", "b.png", "c.png")
    Path("t.csv").write_text("filename, Cat, MEL\na.png, 1, 0\nb.png, 0.0, 1.0\nc.png, 0, 0\n")
    assert labels("t.csv") == {"a.png": "Cat", "b.png": "MEL", "c.png": None}
    Path("t.csv").write_text("filename,cat,dog\na.png,1,0\nb.png,1,1\n")
    with pytest.raises(TauProbeError, match="line 3: both cat and dog"):
        labels("t.csv")
    Path("t.csv").write_text("filename,cat,dog,age\na.png,1,0,4\nb.png,0,1,7\n")
    assert labels("t.csv") == {"a.png": "cat", "b.png": "dog"}
    Path("t.csv").write_text("filename,blurred,dark,age\na.png,1,0,4\nb.png,0,0,7\n")
    with pytest.warns(TauProbeWarning, match="no `label` column"):
        assert not any(labels("t.csv").values())


def test_ids_without_an_extension():
    write("images/007.png", "images/1.2.840.jpg")
    Path("t.csv").write_text("id,label\n007,cat\n1.2.840,dog\n")
    assert labels("t.csv", root="images") == {"007.png": "cat", "1.2.840.jpg": "dog"}
    write("images/007.jpg")
    with pytest.raises(TauProbeError, match=r"line 2: 007 could be 007\.jpg, 007\.png"):
        labels("t.csv", root="images")


def test_an_image_folders_own_metadata():
    write("set/a.png", "set/more/b.png", "set/c.png")
    Path("set/metadata.csv").write_text("file_name,label\na.png,cat\nmore/b.png,dog\n")
    with pytest.warns(TauProbeWarning, match="does not list set/c.png"):
        assert labels("set") == {"a.png": "cat", "b.png": "dog", "c.png": None}
    Path("set/metadata.csv").write_text("file_name,caption\na.png,a cat\n")
    shutil.rmtree("set/more")
    assert labels("set") == {"a.png": None, "c.png": None}


def test_mvtec():
    write("part/train/good/0.png", "part/test/good/1.png", "part/test/crack/1.png")
    write("part/test/logical/2.png", "part/ground_truth/crack/1_mask.png")
    write("part/ground_truth/logical/2/000.png", "part/ground_truth/logical/2/001.png")
    found = inspection_set("part")
    assert found.good == ["part/test/good/1.png"]
    assert found.masks() == {
        "part/test/crack/1.png": ["part/ground_truth/crack/1_mask.png"],
        "part/test/logical/2.png": [f"part/ground_truth/logical/2/00{n}.png" for n in "01"],
    }
    with pytest.warns(TauProbeWarning, match="only its 1 good training images"):
        assert training_part("part") == ["part/train/good/0.png"]
    write("part/train/bad/0.png")
    assert training_part("part") == "part"


def test_visa():
    write(*(f"pcb/Data/Images/Normal/{number:02d}.JPG" for number in range(20)))
    write("pcb/Data/Images/Anomaly/0.JPG", "pcb/Data/Masks/Anomaly/0.png")
    found = inspection_set("pcb")
    assert (len(found.train), len(found.good)) == (18, 2)
    assert found.masks() == {"pcb/Data/Images/Anomaly/0.JPG": ["pcb/Data/Masks/Anomaly/0.png"]}
    Path("split_csv").mkdir()
    Path("split_csv/1cls.csv").write_text(
        "object,split,label,image,mask\npcb,test,normal,pcb/Data/Images/Normal/04.JPG,\n"
        "other,test,normal,other/Data/Images/Normal/05.JPG,\n"
    )
    assert inspection_set("pcb").good == ["pcb/Data/Images/Normal/04.JPG"]


@pytest.mark.parametrize("out", ["f.npz", "f.parquet"])
def test_groups_reach_stored_embeddings(out, data, probe_folder):
    table = [{"path": path, "group": f"0{n % 2}"} for n, path in enumerate(files(data.test)[:4])]
    write_rows("t.csv", table)
    embed_pool("t.csv", out, backbone=probe_folder)
    assert Reader(out, labelled=True).read(None, Request()).groups == ["00", "01", "00", "01"]


@own_weights
def test_a_label_is_not_used_for_another_image(data, probe_folder):
    shutil.copytree(data.test, "pool")
    table = [
        {"path": path, "label": path.parent.name, "hash": content_hash(path.read_bytes())}
        for path in files("pool")
    ]
    table[1]["hash"] = "0cc175b9c0f1b6a831c399e269772661"  # someone's own MD5
    write_rows("labels.csv", table)
    shutil.copy(files(data.novel)[0], "pool/red/r003.png")
    with pytest.warns(TauProbeWarning, match=r"r003.png \(not the image that was labelled"):
        probe = Probe.fit("labels.csv", backbone=probe_folder)
    assert probe.info()["class_counts"] == {"blue": 10, "green": 10, "red": 9}


def test_a_users_own_npz():
    features = np.eye(3)
    np.savez("f.npz", features=features, paths=["a", "b", "c"], labels=[[0], [1], [1]])
    found = Reader("f.npz", labelled=True).read(None, Request())
    assert (found.paths, found.labels) == (["a", "b", "c"], ["0", "1", "1"])
    np.savez("f.npz", features=features, labels=features)
    assert Reader("f.npz", labelled=True).read(None, Request()).labels == ["0", "1", "2"]


def test_a_folders_metadata_gives_groups_without_labels(data):
    shutil.copytree(data.test / "red", "pool")
    Path("pool/metadata.csv").write_text("file_name,group,Site\nr001.png,p1,Oslo\n")
    second = list(Source("pool", labelled=False))[1]
    assert (second.group, second.user_cells()) == ("p1", {"Site": "Oslo"})
    Path("pool/metadata.csv").write_text('file_name,label\nr001.png,"red\n')
    with pytest.raises(TauProbeError, match="Check its quotes"):
        Source("pool", labelled=True).count()
    assert Source("pool", labelled=False).count() == 10


def test_an_npz_in_any_order_is_read_and_a_pickle_never_is():
    features = np.asfortranarray(np.arange(6.0).reshape(3, 2))
    np.savez_compressed("f.npz", features=features, groups=[b"a", b"a", b"b"])
    found = Reader("f.npz", labelled=True).read(None, Request())
    assert (found.features.tolist(), found.groups) == (features.tolist(), ["a", "a", "b"])
    np.savez("pickled.npz", features=features, labels=np.array(["a", None, 1], dtype=object))
    np.savez("uneven.npz", features=features, labels=["a"])
    np.savez("scalar.npz", features=1.0)
    Path("cut.npz").write_bytes(Path("f.npz").read_bytes()[:100])
    problems = {
        "pickled": "is pickled",
        "uneven": "differ in",
        "cut": "cut off",
        "scalar": "Cannot",
    }
    for name, message in problems.items():
        with pytest.raises(TauProbeError, match=message):
            Reader(f"{name}.npz", labelled=True).read(None, Request())


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("home/set/cat/0.png")
    Path("t.csv").write_text("path,label\ncat/0.png,cat\n~/set/cat/0.png,cat\n")
    assert labels("~/set") == labels("t.csv", root="~/set") == {"0.png": "cat"}


@own_weights
def test_a_folder_is_listed_once(data, backbone, monkeypatch):
    walked, walk = [], listing.walk
    monkeypatch.setattr(
        listing, "walk", lambda *given, **options: walked.append(given) or walk(*given, **options)
    )
    Probe.fit(data.train, backbone=backbone)
    assert len(walked) == 1
