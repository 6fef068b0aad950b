"""Pools in archives and on S3."""

import io
import json
import shutil
import tarfile
import threading
from pathlib import Path
from typing import ClassVar

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from expected import own_weights, too_few_to_calibrate
from fsspec.implementations.memory import MemoryFileSystem
from samples import files, fill_in, rows
from servers import seaweed_s3, wait_for

from tau_probe import Probe, TauProbeWarning, embed_pool, score_pool, select
from tau_probe.data.items import Item
from tau_probe.data.sources import Source
from tau_probe.data.urls import request_url


def webdataset(folder):
    with tarfile.open("shard.tar", "w") as archive:
        for path in files(folder):
            for suffix, content in (("cls", path.parent.name.encode()), ("png", path.read_bytes())):
                member = tarfile.TarInfo(f"{path.stem}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return "shard.tar"


def zipped(folder):
    shutil.make_archive("shard", "zip", folder)
    return "shard.zip"


def hugging_face(folder):
    names = ["blue", "green", "red"]
    records = [
        {
            "image": {"bytes": path.read_bytes(), "path": path.name},
            "label": names.index(path.parent.name),
        }
        for path in files(folder)
    ]
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pq.write_table(pa.Table.from_pylist(records, metadata=about), "shard.parquet")
    return "shard.parquet"


@own_weights
@pytest.mark.parametrize("pack", [webdataset, zipped, hugging_face])
def test_an_archive_is_a_pool(pack, probe, data, backbone):
    shard = pack(data.test)
    found = probe.score(shard)
    assert sorted(found.score) == pytest.approx(sorted(probe.score(data.test).score), abs=1e-2)
    assert probe.score(found.path[7]).score[0] == pytest.approx(found.score[7], abs=1e-2)
    assert Probe.fit(shard, backbone=backbone).classes == probe.classes
    select(shard, 3, probe=probe, out="batch", format="folder")
    assert (
        len({p.read_bytes() for p in files("batch")} & {p.read_bytes() for p in files(data.test)})
        == 3
    )


@too_few_to_calibrate
def test_picks_from_an_archive_can_be_fitted_on(probe, data, backbone):
    select(zipped(data.test), 9, probe=probe, out="selected.csv")
    fill_in("selected.csv")
    with pytest.warns(TauProbeWarning, match="a strategy chose cannot calibrate"):
        assert Probe.fit("selected.csv", backbone=backbone).info()["images"] == 9


def test_a_cut_shard_keeps_its_first_images(probe, data):
    content = Path(webdataset(data.test)).read_bytes()
    Path("shard.tar").write_bytes(content[: len(content) // 2 + 700])
    errors = probe.score("shard.tar").error
    assert not any(errors[:10])
    assert "cannot read the archive" in errors[-1]


@pytest.fixture
def s3(monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS (`weed`) on the PATH")
    with seaweed_s3() as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        filesystem = fsspec.filesystem("s3")
        filesystem.mkdir("pool")
        wait_for(lambda: filesystem.exists("pool"))
        yield filesystem
    type(filesystem).clear_instance_cache()


def test_s3(s3, probe, data):
    s3.put_file(webdataset(data.test), "pool/shards/0.tar")
    s3.put_file(str(files(data.novel)[0]), "pool/z.png")
    score_pool(probe, "s3://pool", "scores.csv")
    table = rows("scores.csv")
    assert [table[0]["path"], table[-1]["path"]] == [
        "s3://pool/shards/0.tar::b000.png",
        "s3://pool/z.png",
    ]
    expected = probe.score([data.test, files(data.novel)[0]]).score
    assert [float(row["score"]) for row in table] == pytest.approx(expected, abs=1e-2)
    select("s3://pool/shards/*.tar", 2, probe=probe, out="batch", format="folder")
    assert len(files("batch")) == 2

    check_globs_and_fresh_listings(s3, data)
    check_presigned_urls(s3, probe, data)


def check_globs_and_fresh_listings(s3, data):
    for path in files(data.test)[::10]:
        s3.put_file(str(path), f"pool/train/{path.parent.name}/{path.name}")
    for url in ("s3://pool/train/*/*.png", "s3://pool/train"):
        assert [item.label for item in Source(url, labelled=True)] == ["blue", "green", "red"]
    s3.pipe_file("pool/train/red/empty.png", b"")
    assert [item.error for item in Source("s3://pool/train", labelled=True)][2] == "empty file"


def check_presigned_urls(s3, probe, data):
    s3.put_file(str(files(data.test)[0]), "pool/a b+c.png")
    signer = fsspec.filesystem("s3", config_kwargs={"signature_version": "s3v4"})
    urls = [signer.sign(f"pool/{key}") for key in ("a b+c.png", "shards/0.tar", "gone.png")]
    urls.append(urls[0].replace("Signature=", "Signature=0"))
    Path("urls.csv").write_text("\n".join(["path", *urls]))
    Path("out").mkdir()
    score_pool(probe, "urls.csv", "out/scores.csv", report="out/report.html")
    select(urls[1], 2, probe=probe, out="out/batch", format="folder")
    embed_pool(urls, "out/features.npz", backbone=probe.encoder.spec.name)
    table = rows("out/scores.csv")
    assert table[0]["path"] == urls[0].partition("?")[0]
    assert float(table[0]["score"]) == pytest.approx(float(table[1]["score"]), abs=1e-3)
    assert [bool(row["error"]) for row in table] == [False] * 31 + [True] * 2
    assert len(files("out/batch")) == 2
    assert Path("out/report.html").read_text().count("data:image/jpeg") > 10
    assert {type(path) for path in probe.embed(urls[:2]).paths} == {str}
    written = [path.read_bytes() for path in Path("out").rglob("*.*")]
    written += [str(dict(np.load("out/features.npz"))).encode()]
    assert not any(b"Signature" in content or b"Expires" in content for content in written)


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://h/a.jpg?sv=2024&sp=r&sig=x", "https://h/a.jpg"),
        ("https://h/image?id=17&token=x", "https://h/image?id=17"),
        ("https://me:x@h/a.jpg", "https://h/a.jpg"),
        ("https://h/a.jpg?w=200", "https://h/a.jpg?w=200"),
    ],
)
def test_what_an_output_holds_of_a_url(url, public):
    (item,) = Source(url, labelled=False)
    assert (item.path, item.ref.url) == (public, url)
    assert type(item.path) is str
    assert "=x" not in f"{item!r} {item.ref!r} {item.ref}"


def test_a_secret_is_remembered_for_results_but_not_lent_to_other_inputs():
    signed = "https://h/kept.tar?sig=x"
    (item,) = Source("https://h/kept.tar::a.jpg?sig=x", labelled=False).files()
    assert (item.path, request_url(item.ref)) == ("https://h/kept.tar::a.jpg", signed)
    assert request_url(Item("https://h/kept.tar::b.jpg").ref) == signed
    (unsigned,) = Source("https://h/kept.tar", labelled=False).files()
    assert request_url(unsigned.ref) == "https://h/kept.tar"


class Unreliable(MemoryFileSystem):
    """Fails each file's first read, an archive's halfway, and counts the reads in progress."""

    protocol = "unreliable"
    failed: ClassVar = set()
    together = threading.Barrier(1)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unreliable://"))

    def cat_file(self, path, **options):
        self.together.wait(10)
        self.fail_once(path)
        return super().cat_file(path, **options)

    def _open(self, path, *arguments, **options):
        filesystem, content = self, super()._open(path, *arguments, **options).getvalue()

        class File(io.BytesIO):
            def read(self, size=-1):
                if self.tell():
                    filesystem.fail_once(path)
                return super().read(size)

        return File(content)

    def fail_once(self, path):
        if path not in self.failed:
            self.failed.add(path)
            raise ConnectionResetError


def test_reads_run_together_and_are_retried(data, monkeypatch):
    fsspec.register_implementation("unreliable", Unreliable, clobber=True)
    monkeypatch.setattr(Unreliable, "together", threading.Barrier(8))
    originals = [path.read_bytes() for path in files(data.test)]
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/pool/{number}.png": originals[number] for number in range(8)})
    memory.put_file(webdataset(data.test), "/shards/0.tar")
    source = Source(["unreliable:///pool", "unreliable:///shards"], labelled=False)
    assert [item.content for item in source.stream()] == originals[:8] + originals
    assert len(Unreliable.failed) == 9
