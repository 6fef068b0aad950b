"""The same labels give the same classes, in every container and spelling."""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from expected import some_strays, uneven_flags
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import clusters, encoded, files, rows, write_classes, write_rows
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tau_probe import Embeddings, Probe, TauProbeError, evaluate, merge_labels, score_pool
from tau_probe.core.labels import StoredName, normalise_labels
from tau_probe.data.sources import Source
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader

PICTURE = encoded(Image.new("RGB", (4, 4)))
# For each kind of column, each class and its spellings. A column's values have one type.
KINDS = [
    {"0": [0], "12": [12], None: [-1, None]},
    {"0": [0.0], "12": [12.0], "0.5": [0.5], None: [-1.0, np.nan]},
    {"True": [True], "False": [False]},
    {
        "1": ["1", "1.0", " 1.00", "[1]", "1.000000000000000000e+00"],
        "01": ["01"],
        "True": ["true", "TRUE"],
        "big café": [
            "big café",
            "big\xa0café ",
            "big  cafe\u0301",
            "\u200bbig café",
            "['big café']",
        ],
        "NA": ["NA"],
        "[other]": ["[other]"],
        "(0, 10]": ["(0, 10]"],
        None: ["", " ", "-1", "-1.0", "[]"],
    },
]
SPELLED = [[(name, value) for name in kind for value in kind[name]] for kind in KINDS]


class Samples(torch.utils.data.Dataset):
    def __init__(self, targets):
        self.targets = targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return PICTURE, self.targets[row]


def containers(values, folder):
    """Each holds `values` as its labels, and is written by its own library."""
    paths = [f"{folder}/{row}.png" for row in range(len(values))]
    for path in paths:
        Path(path).touch()
    frame = pd.DataFrame({"path": paths, "label": values})
    frame.to_csv(f"{folder}/t.csv", index=False)
    frame.to_excel(f"{folder}/t.xlsx", index=False)
    frame.to_parquet(f"{folder}/t.parquet")
    frame.to_json(f"{folder}/t.jsonl", orient="records", lines=True)
    pictures = pd.DataFrame({"image": [PICTURE] * len(values), "label": values})
    pictures.to_parquet(f"{folder}/images.parquet")
    with tarfile.open(f"{folder}/t.tar", "w") as tar:
        for row, value in enumerate(frame["label"].fillna(-1)):
            for suffix, content in (("png", PICTURE), ("cls", str(value).encode())):
                member = tarfile.TarInfo(f"{row}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    stored = ["t.csv", "t.xlsx", "t.parquet", "t.jsonl", "images.parquet", "t.tar"]
    hub = datasets.Dataset.from_dict({"path": paths, "label": values})
    return [*(f"{folder}/{name}" for name in stored), frame, pictures, hub, Samples(values)]


@given(st.sampled_from(SPELLED).flatmap(lambda kind: st.lists(st.sampled_from(kind), min_size=2)))
def test_every_container_and_spelling_gives_the_same_classes(drawn):
    expected, values = map(list, zip(*drawn, strict=True))
    features = np.ones((len(values), 2))
    with tempfile.TemporaryDirectory() as folder:
        for data in containers(values, folder):
            assert [item.label for item in Source(data, labelled=True)] == expected
        array = np.array([np.nan if value is None else value for value in values])
        np.savez(stored := f"{folder}/f.npz", features=features, labels=array)
        assert Reader(stored, labelled=True).read(None, Request()).labels == expected
    for labels in (values, array, array[:, None], pd.Series(values), pd.Categorical(values)):
        assert Embeddings(features, labels=labels).labels == expected
        assert Reader(features, labelled=False).read(None, Request(), labels).labels == expected


def test_one_hot_rows():
    marks = np.array([[0, 1], [1, 0], [0, 0]], float)
    for labels in (marks, marks > 0, marks.tolist(), list(marks), torch.tensor(marks)):
        assert Embeddings(np.eye(3)).labelled(labels).labels == ["1", "0", None]
    assert normalise_labels(pd.get_dummies(["dog", "cat", None])) == ["dog", "cat", None]
    assert Probe.fit_features(clusters(40, 0, (0, 1)), np.eye(2).repeat(40, 0)).classes == [
        "0",
        "1",
    ]


@pytest.mark.parametrize("label", [["a", "b"], [0.3, 0.7], [1, 1], "a|b", '["a","b"]', "[0. 1.]"])
def test_several_labels_are_refused_where_labels_are_read(label):
    Path("a.png").touch()
    write_rows("t.csv", [record := {"path": "a.png", "label": label}])
    Path("t.jsonl").write_text(json.dumps(record))
    np.savez("f.npz", features=np.ones((1, 2)), labels=[label])
    for data in ("t.csv", "t.jsonl", pd.DataFrame([record])):
        with pytest.raises(TauProbeError, match=r"is a list.*one class"):
            Reader(data, labelled=True)
        assert Reader(data, labelled=False).total == 1
    with pytest.raises(TauProbeError, match=r"is a list.*one class"):
        Reader("f.npz", labelled=True).read(None, Request())
    assert len(Reader("f.npz", labelled=False).read(None, Request())) == 1
    with pytest.raises(TauProbeError, match=r"is a list.*one class"):
        Probe.fit_features(np.ones((1, 2)), [label])


def test_a_table_saved_with_gaps_agrees_with_a_later_one(data):
    first, second, third = map(str, files(data.test)[:3])
    pd.DataFrame({"path": [first, second], "label": [1, None]}).to_csv("labels.csv", index=False)
    write_rows("export.csv", [{"path": path, "label": "1"} for path in (first, third)])
    merge = merge_labels("export.csv", data.test)
    assert (merge.added, merge.unchanged, merge.conflicts) == (1, 1, [])
    assert [item.label for item in Source("labels.csv", labelled=True)] == ["1", None, "1"]


def test_groups_are_one_however_they_are_spelled(probe, data):
    spellings = ["P 1", "p\xa0 1 ", 7.0, "7.0", "07", -1]
    expected = ["P 1", "P 1", "7", "7", "07", "-1"]
    assert Embeddings(np.eye(6), groups=spellings).groups == expected
    records = zip(files(data.test), spellings, strict=False)
    write_rows("t.csv", [{"path": path, "group": group} for path, group in records])
    assert probe.embed("t.csv").groups == expected


def test_a_sum_of_image_folders_keeps_each_ones_classes():
    first, second = write_classes("a", 2, 0, ["blue", "red"]), write_classes("b", 2, 0, ["green"])
    expected = [(str(path.absolute()), path.parent.name) for path in files(first) + files(second)]
    both = ImageFolder(first) + ImageFolder(second)
    assert [(item.path, item.label) for item in Source(both, labelled=True)] == expected
    both = ImageFolder(first) + ImageFolder(second, transforms.ToTensor())
    for data in (Subset(both, [4, 2, 0]), DataLoader(Subset(both, [4, 2, 0]), 2)):
        assert [item.label for item in Source(data, labelled=True)] == ["green", "red", "blue"]
    with pytest.raises(TauProbeError, match="differ in their classes"):
        list(Source(DataLoader(both, 2, sampler=[0, 4]), labelled=True))


@some_strays
@uneven_flags
def test_a_stored_probe_keeps_its_class_names_and_new_labels_match_them():
    stored = ["-1", "1.0", "big\xa0cat"]
    Probe.fit_features(clusters(30, 0), [StoredName(n) for n in stored for _ in range(30)]).save(
        "p"
    )
    probe, labels = Probe.load("p"), [1] * 20 + ["big cat"] * 20
    test, held, new = (clusters(20, seed, (1, 2)).labelled(labels) for seed in (1, 2, 3))
    assert evaluate(probe, test, clusters(9, 4, (5,)))["classification"][0]["accuracy"] == 1
    probe.calibrate(held).update(new).save("p")
    assert Probe.load("p").info()["class_counts"] == dict(zip(stored, (30, 50, 50), strict=True))


def test_a_table_of_scores_is_not_learned_from(cli, probe, probe_folder, data):
    score_pool(probe, data.novel, "scores.csv")
    probe.save("probe")
    for command in ("update", "calibrate", "fit --out other", "train --out other", "eval --id"):
        assert "tau-probe select" in cli(command, "scores.csv", code=1).err
    with pytest.raises(TauProbeError, match="table of scores"):
        Probe.load(probe_folder).update(pd.DataFrame(rows("scores.csv")))
    assert len(probe.score("scores.csv")) == 20
