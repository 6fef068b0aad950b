"""Reading single members of archives. Work is measured in bytes read, not in seconds."""

import io
import os
import random
import tarfile
import zipfile
from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from samples import encoded, rows, write_rows

from tau_probe import Embeddings, TauProbeWarning, audit, embed_pool
from tau_probe.audits.inputs import gather
from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import ImageRef
from tau_probe.data import remote
from tau_probe.data.containers import parquet, registry, tar
from tau_probe.data.fetch import content_hash, read_content
from tau_probe.data.items import Item
from tau_probe.data.sources import Source
from tau_probe.encode.reader import Reader
from tau_probe.labels.table import LabelTable
from tau_probe.serve.label.startup import open_loop

SEEKABLE = ["a.tar", "a.zip", "a.parquet"]


def pack(name, count=100, seed=0, content=None):
    """Write an archive, and return each member's bytes by its path."""
    generator = random.Random(seed)
    contents = [content(n) if content else generator.randbytes(16_000) for n in range(count)]
    members = [f"{'long/' * 30}{n}.png" for n in range(count)]
    if name.endswith(".parquet"):
        members = range(count)
        pq.write_table(pa.table({"image": contents}), name, row_group_size=4)
    elif name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, each in zip(members, contents, strict=True):
                archive.writestr(member, each)
    else:
        write_tar(name, dict(zip(members, contents, strict=True)))
    return {f"{name}::{member}": each for member, each in zip(members, contents, strict=True)}


def write_tar(name, members):
    with tarfile.open(name, "w:gz" if "gz" in name else "w") as archive:
        for member, content in members.items():
            header = tarfile.TarInfo(member)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


@pytest.fixture
def passes(monkeypatch):
    """How many times over a file has been read so far."""
    read = Counter()

    class Counted(io.FileIO):
        def read(self, size=-1):
            content = super().read(size)
            read[os.path.basename(self.name)] += len(content)
            return content

    monkeypatch.setattr(remote, "open", Counted, raising=False)
    return lambda name: read[name] / os.path.getsize(name)


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_members_in_any_order_from_any_thread_take_one_pass(name, passes):
    members = pack(name)
    paths = random.Random(0).sample(list(members), len(members))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read_content, map(Item, paths))) == [members[p] for p in paths]
    assert passes(name) < 1.3


def test_a_parquet_row_costs_its_row_group(passes):
    members = pack("a.parquet")
    assert read_content(Item("a.parquet::57")) == members["a.parquet::57"]
    assert passes("a.parquet") < 0.2
    shuffled = random.Random(0).sample(list(members), len(members))
    assert {item.path: item.content for item in Source(shuffled, labelled=False)} == members
    assert passes("a.parquet") < 1.3


@pytest.mark.parametrize("name", [*SEEKABLE, "a.tar.gz", "gzipped.tar", "large-groups.parquet"])
def test_members_asked_for_one_by_one_take_one_pass(name, passes, monkeypatch):
    if name.startswith("large"):
        monkeypatch.setattr(parquet, "_MAX_ROW_GROUP_BYTES", 0)
    members = pack(name)
    paths = list(members)
    found = iter(Source(map(Item, [*paths, paths[3], f"{name}::999"]), labelled=False))
    assert [next(found).content for _ in members] == list(members.values())
    assert passes(name) < 1.3
    assert next(found).content == members[paths[3]]
    assert next(found).error == "not in the archive"
    assert read_content(Item(paths[50])) == members[paths[50]]
    listed = registry.container_of(ImageRef(name)).list()
    assert [f"{name}::{ref.member}" for ref in listed] == paths


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_an_audit_of_stored_embeddings_reads_its_archive_once(name, passes, probe_folder):
    def noise(seed):
        return encoded(Image.frombytes("RGB", (80, 80), random.Random(seed).randbytes(19_200)))

    pack(name, count=40, content=noise)
    embed_pool(name, "f.npz", backbone=probe_folder, scorer="knn")
    before = passes(name)
    with pytest.warns(TauProbeWarning, match="needs at least two classes"):
        assert audit("f.npz").images == 40
    assert 0.9 < passes(name) - before < 1.3


@pytest.mark.parametrize(("name", "count"), [("a.tar", 1000), ("a.tar.gz", 200)])
def test_audit_and_label_read_each_member_once_in_any_order(name, count, monkeypatch):
    members = pack(name, count, content=lambda n: encoded(Image.new("I;16", (2, 2), n)))
    paths = random.Random(0).sample(list(members), count)
    hashes = [content_hash(members[path]) for path in paths]
    features = np.random.default_rng(0).normal(size=(count, 8))
    images = Embeddings(features, paths, hashes=hashes)
    reads, content = [], tar._content
    monkeypatch.setattr(tar, "_content", lambda *both: reads.append(1) or content(*both))
    gathered = gather([Reader(images, labelled=False)], None, torch.Generator())
    assert len(gathered.names) == len(reads) == count

    # A labelled image that has moved makes `label` search the pool for it.
    reads.clear()
    write_rows("labels.csv", [{"path": "moved.png", "label": "a", "hash": hashes[-1]}])
    with pytest.warns(TauProbeWarning, match="1 paths in labels.csv have changed"):
        open_loop(images, LabelTable("labels.csv"))
    assert rows("labels.csv")[0]["path"] == paths[-1]
    assert 0 < len(reads) <= count


@pytest.mark.parametrize("name", SEEKABLE)
def test_counting_and_streaming_take_one_pass(name, passes):
    members = pack(name)
    source = Source(name, labelled=False)
    assert source.count() == len(members)
    assert passes(name) < 0.15
    assert {item.path: item.content for item in source.stream()} == members
    assert passes(name) < 1.2


def test_a_count_leaves_out_what_the_stream_does():
    colour, grey = (encoded(Image.new(mode, (8, 8))) for mode in ("RGB", "L"))
    images = {"a.jpg": colour, "b.jpg": colour, "b.png": colour, "c.png": grey}
    others = {"a.png": grey, "a.cls": b"1", "c.seg.png": grey, "c.txt": b""}
    write_tar("a.tar", dict(sorted((images | others).items())))
    source = Source("a.tar", labelled=True)
    assert source.count() == 4
    assert [item.ref.member for item in source] == list(images)
    pack("a.tar.gz", count=2)
    assert Source(["a.tar", "a.tar.gz"], labelled=False).count() is None


@pytest.mark.parametrize("name", SEEKABLE)
def test_a_rewritten_archive_is_indexed_again(name):
    first = next(iter(pack(name, count=2)))
    read_content(Item(first))
    members = pack(name, count=3, seed=1)
    assert {path: read_content(Item(path)) for path in members} == members


def test_a_cut_tar_gives_its_whole_members():
    members = pack("a.tar", count=4)
    Path("a.tar").write_bytes(Path("a.tar").read_bytes()[:45_000])
    first, second, *lost = members
    assert [read_content(Item(path)) for path in (first, second)] == list(members.values())[:2]
    for path in (*lost, "gone.tar::x.png"):
        with pytest.raises(ImageError, match="cannot read the archive"):
            read_content(Item(path))
    assert Source("a.tar", labelled=False).count() is None


@pytest.mark.parametrize(("limit", "value"), [("_MAX_ARCHIVES_KEPT", 2), ("_MAX_MEMBERS_KEPT", 3)])
def test_the_indexes_are_bounded(limit, value, monkeypatch):
    monkeypatch.setattr(registry, "_kept", OrderedDict())
    monkeypatch.setattr(registry, limit, value)
    for number in range(4):
        read_content(Item(next(iter(pack(f"{number}.tar", count=3)))))
    assert [Path(path).name for path in registry._kept] == ["2.tar", "3.tar"]
