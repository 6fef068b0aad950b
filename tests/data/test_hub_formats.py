"""Hugging Face Parquet and WebDataset shards, written by their own libraries."""

import io
import tarfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image
from samples import encoded

from tau_probe import TauProbeError
from tau_probe.data.sources import Source

IMAGES = [encoded(Image.new("RGB", (8, 8), colour)) for colour in ("red", "green", "blue")]
MASK = encoded(Image.new("L", (8, 8)))


def items(data, labelled=True):
    return list(Source(data, labelled=labelled))


def hub_table(path, **columns):
    names = {name: datasets.ClassLabel(names=["cat", "dog"]) for name in columns}
    features = datasets.Features(image=datasets.Image(), **names)
    rows = {"image": [{"bytes": image, "path": None} for image in IMAGES], **columns}
    datasets.Dataset.from_dict(rows, features).to_parquet(path)


@pytest.mark.parametrize("column", ["label", "labels", "species"])
def test_class_names_come_from_the_schema(column):
    Path("repo/data").mkdir(parents=True)
    hub_table("repo/data/train-00000-of-00001.parquet", **{column: [1, -1, 0]})
    found = [(item.label, item.content) for item in items("repo")]
    assert found == list(zip(["dog", None, "cat"], IMAGES, strict=True))


def test_two_class_columns_are_refused_only_where_labels_matter():
    hub_table("t.parquet", fine=[0, 1, 1], coarse=[0, 0, 0])
    with pytest.raises(TauProbeError, match="several class columns: fine, coarse"):
        items("t.parquet")
    assert len(items("t.parquet", labelled=False)) == 3


def test_rows_with_a_path_and_no_bytes():
    Path("set").mkdir()
    Path("set/a.png").write_bytes(IMAGES[0])
    cells = [{"bytes": None, "path": name} for name in ("a.png", "gone.png")]
    table = pa.table({"image": pa.array(cells, datasets.Image.pa_type), "label": [-1, 4]})
    pq.write_table(table, "set/t.parquet")
    first, second = items("set/t.parquet")
    assert (first.content, first.label, second.label) == (IMAGES[0], None, "4")
    assert "gone.png" in second.error


def shard(path, samples):
    with webdataset.TarWriter(path) as writer:
        for sample in samples:
            writer.write(sample)


def test_one_row_a_sample():
    shard(
        "s.tar",
        [
            {"__key__": "v1.0/a", "png": IMAGES[0], "seg.png": MASK, "cls": 3},
            {"__key__": "v1.0/b", "rgb.png": IMAGES[1], "depth.png": MASK, "cls": 4},
            {"__key__": "v1.0/c", "jpg": IMAGES[2], "png": MASK, "cls": 5},
        ],
    )
    source = Source("s.tar", labelled=True)
    assert [(item.content, item.label) for item in source] == list(zip(IMAGES, "345", strict=True))
    assert source.passed_over == {"mask or other part of a sample": 3}


def test_numbered_names_in_a_plain_tar_are_all_images():
    with tarfile.open("s.tar", "w") as archive:
        for number in range(150):
            for suffix, content in (("png", IMAGES[0]), ("cls", str(number).encode())):
                member = tarfile.TarInfo(f"cat.{number}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    assert [item.label for item in items("s.tar")] == [str(number) for number in range(150)]


def test_a_brace_range():
    for number in range(3):
        shard(f"s-{number:03d}.tar", [{"__key__": "a", "png": IMAGES[number]}])
    assert [item.content for item in items("s-{001..002}.tar")] == IMAGES[1:]
    with pytest.raises(TauProbeError, match=r"s-003\.tar does not exist"):
        items("s-{000..009}.tar")


@pytest.mark.parametrize("spare", [0, 100])
def test_a_tar_cut_between_two_members(spare):
    shard("s.tar", [{"__key__": str(n), "png": image} for n, image in enumerate(IMAGES)])
    with tarfile.open("s.tar") as archive:
        cut = archive.getmembers()[2].offset + spare
    Path("s.tar").write_bytes(Path("s.tar").read_bytes()[:cut])
    *whole, last = items("s.tar")
    assert [item.content for item in whole] == IMAGES[:2]
    assert "cut off" in last.error
