"""Paths that name a part of a file."""

import hashlib
import shutil
from pathlib import Path

import pytest
from samples import files, write_rows

from tau_probe.core.image_ref import ImageRef
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import Item
from tau_probe.data.tables.paths import PathWriter, locate

SPELLINGS = {
    "a/x.jpg": ImageRef("a/x.jpg"),
    "a::b.jpg": ImageRef("a::b.jpg"),
    "a.tar::./d/x::y.jpg": ImageRef("a.tar", "./d/x::y.jpg"),
    "shard.parquet::17": ImageRef("shard.parquet", "17"),
    "clip.mp4::120": ImageRef("clip.mp4", frame=120),
    "scan.tif::0": ImageRef("scan.tif", frame=0),
    "photo.jpg::xywh=10,20,30,40": ImageRef("photo.jpg", box=(10, 20, 30, 40)),
    "a.ZIP::scan.tif::3::xywh=0,0,5,6": ImageRef("a.ZIP", "scan.tif", 3, (0, 0, 5, 6)),
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_reference_prints_as_it_was_written(text):
    assert ImageRef.parse(text) == SPELLINGS[text]
    assert str(SPELLINGS[text]) == text
    assert PathWriter("out")(text) == f"../{text}"
    assert locate(f"../{text}", "out") == text


def test_a_frame_or_box_has_its_own_hash():
    Path("x.tif").write_bytes(b"content")
    regions = ["", "::0", "::1", "::xywh=0,0,1,1", "::0::xywh=0,0,1,1"]
    hashes = [hash_or_empty(Item(f"x.tif{region}")) for region in regions]
    assert hashes[0] == hashlib.sha256(b"content").hexdigest()
    assert len(set(hashes) - {""}) == len(regions)


def test_a_frame_or_box_is_never_read_as_the_whole_file(probe, data):
    shutil.copy(files(data.test)[0], "x.png")
    shutil.make_archive("a", "zip", data.test)
    paths = ["x.png::0", "x.png::xywh=1,2,3,4", "a.zip::red/r000.png::1", "x.png"]
    write_rows("t.csv", [{"path": path} for path in paths])
    for pool in (paths, "t.csv"):
        scores = probe.score(pool)
        assert list(scores.path) == paths
        first, box, second, whole = scores.error
        assert (first, box, whole) == ("", "", "")
        assert scores.score[1] != scores.score[3]
        assert "no page 1" in second


def test_a_file_whose_name_holds_the_separator_is_read(probe, data):
    Path("pool").mkdir()
    names = ["a.tar::x.png", "a::b.png", "scan.png::3"]
    for name, path in zip(names, files(data.test), strict=False):
        shutil.copy(path, Path("pool", name))
    write_rows("pool/t.csv", [{"path": name} for name in names])
    expected = probe.embed(files(data.test)[:3]).hashes
    assert probe.embed("pool").hashes == probe.embed("pool/t.csv").hashes == expected
