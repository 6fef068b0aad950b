"""Pools in archives and on S3."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import files, fill_in, rows
from servers import free_ports, serving, wait_for

from tau_probe import Probe, score_pool, select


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


def test_picks_from_an_archive_can_be_fitted_on(probe, data, backbone):
    select(zipped(data.test), 9, probe=probe, out="selected.csv")
    fill_in("selected.csv")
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
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-only"}
    names = [
        f"{part}.port{grpc}"
        for part in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in (keys | settings | {"AWS_DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    command = "weed server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false"
    options = [
        "-master.volumeSizeLimitMB=8",
        "-s3.port.iceberg=0",
        *(f"-{n}={p}" for n, p in zip(names, ports, strict=True)),
    ]
    with serving([*command.split(), *options], ports[0]):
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
