"""Labels land on the right images, and the rest of a user's table stays as it was."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from samples import clusters, files, rows, write_rows

from tau_probe import Embeddings, TauProbeError, merge_labels, select
from tau_probe.core.files import file_hash
from tau_probe.labels.table import LabelTable


@pytest.fixture
def pool(data):
    def named(*names):
        Path("pool").mkdir()
        for name, path in zip(names, files(data.test), strict=False):
            shutil.copy(path, Path("pool", name))
        return [f"pool/{name}" for name in names]

    return named


def labels_now():
    return {row["path"]: row["label"] for row in rows("labels.csv")}


def test_after_renumbering_the_content_decides(pool):
    paths = pool("0.png", "1.png", "2.png", "3.png")
    table = [
        {"path": p, "label": c, "hash": file_hash(p)} for p, c in zip(paths, "abcd", strict=True)
    ]
    write_rows("labels.csv", table[:1])
    write_rows("export.csv", table[1:])
    for old, new in (("0", "spare"), ("1", "0"), ("2", "1"), ("spare", "2")):
        os.rename(f"pool/{old}.png", f"pool/{new}.png")
    Path("pool/3.png").write_bytes(Path("pool/3.png").read_bytes() + b"edited")
    merge = merge_labels("export.csv", "pool")
    assert labels_now() == {"pool/2.png": "a", "pool/0.png": "b", "pool/1.png": "c"}
    assert (len(merge.changed), merge.conflicts) == (3, [])
    assert merge.unmatched == ["pool/3.png (its content has changed)"]


def test_a_hash_that_a_spreadsheet_made_a_number_is_ignored(pool):
    write_rows("export.csv", [{"path": pool("0.png")[0], "label": "a", "hash": "1.2E+63"}])
    assert merge_labels("export.csv", "pool").added == 1


def test_overwrite_corrects_a_label(pool):
    pool("0.png")
    Path("labels.csv").write_text("path,label\npool/0.png,a\n")
    Path("export.csv").write_text("path,label\npool/0.png,b\n")
    assert merge_labels("export.csv", "pool").conflicts
    assert labels_now() == {"pool/0.png": "a"}
    assert merge_labels("export.csv", "pool", overwrite=True).corrected
    assert labels_now() == {"pool/0.png": "b"}


def test_label_studio_uploads(pool):
    uploads = {
        "plain.png": "/data/upload/1/0a1b2c3d-plain.png",
        "my cat (1).png": "/data/upload/1/0a1b2c3d-my_cat_1.png",
        "a[2]b, é.png": "/data/upload/1/0a1b2c3d-a2b_%C3%A9.png",
        "taken.png": "/data/upload/taken_aB3dE9z.png",
        "both.png": "upload/7/0a1b2c3d-both_Q1w2e3r.png",
    }
    pool(*uploads, "x y.png", "x_y.png")
    lost = ["/data/upload/1/0a1b2c3d-x_y.png", "/data/upload/1/0a1b2c3d-plain_cropped.png"]
    named = [*uploads.items(), *(("other", name) for name in lost)]
    write_rows("export.csv", [{"image": image, "label": name} for name, image in named])
    merge = merge_labels("export.csv", "pool")
    assert labels_now() == {f"pool/{name}": name for name in uploads}
    assert [line.split()[0] for line in merge.unmatched] == lost


@pytest.mark.parametrize(
    "members",
    [
        {"synsets.txt": "cat\nbig dog\n", "default.txt": 'a.png 0\n"b 2".png 1\nc.png\n'},
        {"cat/cat_a.png": "", "big dog/big dog_b 2.png": "", "no_label/c.png": ""},
        {"cat/a.png": "", "big dog/b 2.png": "", "no_label/c.png": ""},
    ],
)
def test_cvat_imagenet(members, pool):
    pool("a.png", "b 2.png", "c.png")
    with zipfile.ZipFile("task.zip", "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    shutil.unpack_archive("task.zip", "task")
    for export in ("task.zip", "task"):
        assert merge_labels(export, "pool").skipped == ["c.png"]
        assert labels_now() == {"pool/a.png": "cat", "pool/b 2.png": "big dog"}
        Path("labels.csv").unlink()


def test_a_zip_whose_class_is_unclear_is_refused(pool):
    pool("a.png")
    with zipfile.ZipFile("task.zip", "w") as archive:
        archive.writestr("cat/images/a.png", "")
    with pytest.raises(TauProbeError, match="either could be the class"):
        merge_labels("task.zip", "pool")


def test_a_text_table_keeps_its_columns_and_its_form(pool):
    first, second = map(file_hash, pool("0.png", "1.png"))
    top = "\ufeffMy labels\r\n;Path;note;Label;note\r\n"
    Path("labels.csv").write_bytes(f'{top}007;pool/0.png;"two\nlines";a;x'.encode())
    Path("export.csv").write_text("path,label\npool/1.png,=b\n")
    merge_labels("export.csv", "pool")
    assert Path("labels.csv").read_bytes().decode() == (
        f'{top[:-2]};picked;hash\r\n007;pool/0.png;"two\nlines";a;x;;{first}\r\n'
        f";pool/1.png;;'=b;;;{second}\r\n"
    )


@pytest.mark.parametrize(("label", "stored"), [("2", [1, 2]), ("02", ["1", "02"])])
def test_parquet_keeps_its_types(label, stored, pool):
    columns = [pool("0.png", "1.png")[:1], [1], [2**60], [[0.5]], ["x"]]
    names = ["path", "label", "note", "note", ""]
    pq.write_table(pa.table([pa.array(c) for c in columns], names), "labels.parquet")
    Path("export.csv").write_text(f"path,label\npool/1.png,{label}\n")
    merge_labels("export.csv", "pool", "labels.parquet")
    table = pq.ParquetFile("labels.parquet").read()
    assert table.column_names == [*names, "picked", "hash"]
    assert [c.to_pylist() for c in table.columns[1:5]] == [
        stored,
        *([*column, None] for column in columns[2:]),
    ]


def test_json_lines_keep_their_types(pool):
    record = {"Path": pool("0.png", "1.png")[0], "label": 1, "box": [1, 2.5]}
    Path("labels.jsonl").write_text(json.dumps(record))
    Path("export.csv").write_text("path,label\npool/1.png,b\n")
    merge_labels("export.csv", "pool", "labels.jsonl")
    first, second = map(json.loads, Path("labels.jsonl").read_text().splitlines())
    assert (first, second["label"]) == (record | {"hash": file_hash("pool/0.png")}, "b")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_a_row_can_be_removed(suffix, pool):
    write_rows("export.csv", [{"path": p, "label": p} for p in pool("0.png", "1.png", "2.png")])
    merge_labels("export.csv", "pool", f"labels.{suffix}")
    table = LabelTable(f"labels.{suffix}")
    with table.editing() as held:
        del held[1]
    assert [row.label for row in table.rows()] == ["pool/0.png", "pool/2.png"]


def test_an_image_folder_loads_in_datasets_whatever_the_names(pool, probe):
    import datasets

    names = pool("test.png", "a train 2.png", "val_1.PNG", "dev0.png", "0-eval.png", "cat.png")
    select("pool", 6, probe=probe, out="batch", format="imagefolder", suggest=True)
    loaded = datasets.load_dataset("imagefolder", data_dir="batch", cache_dir="cache")
    assert {name: len(split) for name, split in loaded.items()} == {"train": 6}
    assert "rank" in loaded["train"].column_names
    merge_labels("batch", "pool")
    assert set(labels_now()) == set(names)


def test_rows_of_bare_features_are_identified():
    picks = select(Embeddings(clusters(10, seed=0).features), 5, out="selected.csv").picks
    assert [int(row["index"]) for row in rows("selected.csv")] == [pick.index for pick in picks]
    features = Embeddings(clusters(10, seed=0).features)
    again = select(features, 25, exclude="selected.csv").picks
    assert {pick.index for pick in [*picks, *again]} == set(range(30))


def test_select_leaves_out_what_the_label_table_holds(cli, pool, probe_folder):
    paths = pool("0.png", "1.png", "2.png")
    table = [
        {"path": p, "label": c, "hash": file_hash(p)}
        for p, c in zip(paths, ["a", ""], strict=False)
    ]
    write_rows("labels.csv", table)
    os.rename("pool/0.png", "pool/3.png")
    os.rename("pool/2.png", "pool/0.png")
    cli("select pool --budget 3 --probe", probe_folder, warns="only 2 images")
    assert {row["path"] for row in rows("selected.csv")} == {"pool/0.png", "pool/1.png"}


@pytest.mark.parametrize("option", ["--out", "--report"])
@pytest.mark.parametrize(
    "command", ["select --budget 1", "simulate --budget 1 --rounds 1 --test x"]
)
def test_no_output_replaces_labels(command, option, cli, data):
    Path("mine.csv").write_text("path,label\na.png,cat\n")
    assert "mine.csv" in cli(command, data.pool, option, "mine.csv", code=1).err
    assert rows("mine.csv") == [{"path": "a.png", "label": "cat"}]


def test_a_deep_image_goes_out_as_a_png_and_its_label_comes_back(probe):
    Path("pool").mkdir()
    Image.fromarray(np.arange(1600, dtype=np.uint16).reshape(40, 40)).save("pool/frame.tif")
    select("pool", 1, probe=probe, out="batch/cat", format="folder")
    (copy,) = Path("batch/cat").iterdir()
    assert (copy.suffix, Image.open(copy).mode) == (".png", "RGB")
    merge_labels("batch", "pool")
    assert labels_now() == {"pool/frame.tif": "cat"}
