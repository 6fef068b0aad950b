"""Each page of a stack is a row, wherever the stack is, and no page answers for another."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import pytest
import tifffile
from PIL import Image
from samples import encoded, picture, rows, write_rows
from test_deep_images import dicom, dng, tiff

from tau_probe import Preprocessing, merge_labels, select
from tau_probe.core.files import file_hash
from tau_probe.data import fetch, stacks
from tau_probe.data.decode.images import decode
from tau_probe.data.fetch import hash_or_empty, read_content
from tau_probe.data.sources import Source
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader
from tau_probe.training.image_set import ImageSet

GREYS = np.random.default_rng(0).integers(0, 256, (5, 20, 24), np.uint8)


def animation(kind, frames=None, **options):
    first, *rest = frames or map(Image.fromarray, GREYS)
    return encoded(first, kind, save_all=True, append_images=rest, **options)


def shown(data, **options):
    items = Source(data, labelled=False).stream()
    return [decode(read_content(item), np.asarray, **options)[..., 0] for item in items]


STACKS = {
    "pillow.tif": lambda: animation("TIFF", compression="tiff_lzw"),
    "shaped.tif": lambda: tiff(GREYS),
    "shaped, one header.tif": lambda: tiff(GREYS, truncate=True),
    "imagej.tif": lambda: tiff(GREYS, imagej=True, metadata={"axes": "ZYX"}),
    "one header.tif": lambda: tiff(GREYS, imagej=True, metadata={"axes": "ZYX"}, truncate=True),
    "ome.tif": lambda: tiff(GREYS, ome=True, metadata={"axes": "TYX"}),
    "volume.tif": lambda: tiff(GREYS, volumetric=True, tile=(16, 16, 16)),
    "IM0001": lambda: dicom(GREYS, bits=8),
    "rle.dcm": lambda: dicom(GREYS, bits=8, compress=pydicom.uid.RLELossless),
    "a.gif": lambda: animation("GIF"),
    "a.png": lambda: animation("PNG"),
    "a.webp": lambda: animation("WEBP", lossless=True),
    "a.avif": lambda: animation("AVIF", quality=100),
}


@pytest.mark.parametrize("name", STACKS)
def test_each_page_is_a_row_in_any_order(name):
    Path("pool").mkdir()
    Path("pool", name).write_bytes(STACKS[name]())
    items = list(Source("pool", labelled=False))
    assert [item.path for item in items] == [f"pool/{name}::{page}" for page in range(5)]
    assert {item.group for item in items} == {str(Path("pool", name).absolute())}
    assert len({*map(hash_or_empty, items), file_hash(f"pool/{name}")} - {""}) == 6
    assert np.array_equal(shown("pool"), GREYS)
    assert np.array_equal(shown([item.path for item in items[::-1]]), GREYS[::-1])


def test_pages_of_other_sizes_keep_their_order():
    sizes = [(512, 512), (256, 256), (512, 512), (128, 128)]
    Path("a.tif").write_bytes(animation("TIFF", [Image.new("L", size) for size in sizes]))
    assert [page.shape for page in shown("a.tif")] == sizes


@pytest.mark.parametrize(("axes", "kind"), [("ZCYX", "imagej"), ("CZYX", "ome")])
def test_a_stack_of_images_with_channels(axes, kind):
    values = np.stack([0 * GREYS, GREYS], axes.index("C"))
    Path("a.tif").write_bytes(tiff(values, metadata={"axes": axes}, **{kind: True}))
    assert np.array_equal(shown("a.tif", bands=(2,)), GREYS)


def test_previews_and_channels_are_not_pages():
    Path("channels.tif").write_bytes(tiff(GREYS, ome=True, metadata={"axes": "CYX"}))
    with tifffile.TiffWriter("overviews.tif") as writer:
        writer.write(GREYS[0], metadata=None)
        writer.write(GREYS[0, ::2, ::2], subfiletype=1, metadata=None)
    with tifffile.TiffWriter("pyramid.tif", ome=True) as writer:
        writer.write(GREYS[0], subifds=1)
        writer.write(GREYS[0, ::2, ::2], subfiletype=1)
    Path("photo.dng").write_bytes(dng())
    Path("photo.mpo").write_bytes(animation("MPO"))
    Image.open(io.BytesIO(tiff(GREYS))).save("copied.tif", description='{"shape": [5, 20, 24]}')
    Path("still.gif").write_bytes(encoded(Image.fromarray(GREYS[0]), "GIF"))
    found = {item.path: (hash_or_empty(item), item.group) for item in Source(".", labelled=False)}
    assert found == {f"./{path}": (file_hash(path), "") for path in Path().iterdir()}
    assert len(shown(".", bands=(1,))) == 7


def test_jpegs_are_listed_without_being_opened(monkeypatch):
    Path("a.JPG").write_bytes(encoded(Image.fromarray(GREYS[0]), "JPEG"))
    monkeypatch.setattr(stacks, "open_file", None)
    assert Source(".", labelled=False).count() == 1


def stack_with_noise():
    random = np.random.default_rng(5)
    return animation("TIFF", [picture(name, random) for name in ("red", "noise", "noise")])


@pytest.fixture
def bucket():
    """A remote file system that is held in memory."""
    store = fsspec.filesystem("memory")
    yield store
    store.rm("/bucket", recursive=True)


def test_later_pages_of_noise_are_flagged_wherever_the_stack_is(probe, bucket):
    content = stack_with_noise()
    Path("s.tif").write_bytes(content)
    bucket.pipe("/bucket/s.tif", content)
    with zipfile.ZipFile("a.zip", "w") as zipped, tarfile.open("a.tgz", "w:gz") as tar:
        zipped.write("s.tif")
        tar.add("s.tif")
    pq.write_table(pa.table({"image": [content]}), "a.parquet")
    write_rows("t.csv", [{"path": "a.zip::s.tif"}])
    places = ["s.tif", "a.zip", "t.csv", "a.tgz", "a.parquet", "memory://bucket"]
    expected = probe.embed("s.tif").hashes
    for place in [*places, pd.DataFrame({"path": ["s.tif"]})]:
        scores = probe.score(place)
        assert [path[-3:] for path in scores.path] == ["::0", "::1", "::2"]
        assert list(scores.is_ood) == [False, True, True]
        assert probe.embed(scores.path).hashes == expected
        assert len(set(probe.embed(scores.path).groups) - {""}) == 1


def test_a_stack_that_cannot_have_rows_is_an_error(probe):
    content = stack_with_noise()
    Path("misnamed.jpg").write_bytes(content)
    opened = Image.open(io.BytesIO(content))
    *whole, frame = probe.score([content, "misnamed.jpg", opened, opened.copy()]).error
    assert ["pages or frames" in error for error in whole] == [True] * 3
    assert not frame


def test_a_missing_page_is_an_error(probe):
    content = animation("TIFF")
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        Path("cut.tif").write_bytes(content[: file.pages[2].offset])
    *whole, lost = probe.score("cut.tif").error
    assert (whole, "later pages are lost" in lost) == (["", ""], True)
    Path("a.tif").write_bytes(content)
    assert "no page 5: the file has 5" in probe.score("a.tif::5").error[0]


def test_a_stack_is_read_once_for_all_its_pages_and_again_if_it_changes(bucket, monkeypatch):
    reads, read = [], fetch.read_bytes
    monkeypatch.setattr(fetch, "read_bytes", lambda ref: reads.append(ref.file) or read(ref))
    Path("a.tif").write_bytes(tiff(GREYS))
    bucket.pipe("/bucket/a.tif", tiff(GREYS))
    remote = Source("memory://bucket", labelled=False)
    pages = [item.path for item in remote.stream()]
    assert [item.path for item in remote] == pages
    assert np.array_equal(shown(["a.tif", *pages]), [*GREYS, *GREYS])
    assert [Path(file).name for file in reads] == ["a.tif"] * 3
    Path("a.tif").write_bytes(tiff(GREYS[:2] // 2))
    assert np.array_equal(shown("a.tif"), GREYS[:2] // 2)


def test_pages_take_their_files_label_group_and_hash(probe):
    Path("a.tif").write_bytes(tiff(GREYS[:2]))
    Image.fromarray(GREYS[4]).save("b.png")
    write_rows("t.csv", [{"path": "a.tif", "label": "x", "group": "p", "hash": file_hash("a.tif")}])
    about = ImageSet.load(list(Source("t.csv", labelled=True)), Preprocessing()).about
    assert (about.labels, about.groups) == (["x", "x"], ["p", "p"])
    reader = Reader(["a.tif", "b.png"], labelled=False)
    assert reader.read(probe.encoder, Request(), ["x", "y"]).labels == ["x", "x", "y"]


def test_pages_through_a_labelling_tool(probe):
    Path("pool").mkdir()
    Path("pool/a.tif").write_bytes(tiff(GREYS))
    picks = select("pool", 2, probe=probe, out="batch/cat", format="folder").picks
    copies = [np.asarray(Image.open(path))[..., 0] for path in sorted(Path("batch/cat").iterdir())]
    assert np.array_equal(copies, [GREYS[int(pick.path[-1])] for pick in picks])
    merge_labels("batch", "pool")
    assert [row["path"] for row in rows("labels.csv")] == [pick.path for pick in picks]


def test_a_label_for_a_whole_stack_is_one_for_each_page(probe):
    for name, values in (("a", GREYS[:2]), ("b", GREYS[2:4]), ("c", GREYS[4])):
        Path(f"{name}.tif").write_bytes(tiff(values))
    pool = ["a.tif", "b.tif", "c.tif"]
    write_rows("labels.csv", [{"path": "a.tif", "label": "x", "hash": file_hash("a.tif")}])
    assert select(pool, 1, probe=probe, labels="labels.csv").left_out["excluded"] == 2
    Path("sorted/y").mkdir(parents=True)
    shutil.copy("b.tif", "sorted/y")
    assert merge_labels("sorted", pool).added == 2
    found = [(row["path"], row["label"]) for row in rows("labels.csv")]
    assert found == [("a.tif::0", "x"), ("a.tif::1", "x"), ("b.tif::0", "y"), ("b.tif::1", "y")]
    assert len([read_content(item) for item in Source("labels.csv", labelled=True)]) == 4
