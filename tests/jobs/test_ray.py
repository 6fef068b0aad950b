"""A real two-node Ray cluster, on loopback."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from expected import near_duplicates, tolerating, too_few_to_calibrate
from samples import TINY, files, write_classes, write_rows
from servers import failing_once, wait_for

from tau_probe import Probe, TauProbeError, embed_pool, score_pool, select, train
from tau_probe.core.rows import METADATA
from tau_probe.jobs.ray_cluster import shards


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"
        )  # On any system, this means loopback.
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        cluster.add_node(**node)
        yield cluster.address
        cluster.shutdown()


@pytest.fixture(scope="module")
def encoder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder") / "probe"
    with tolerating(near_duplicates, too_few_to_calibrate):
        train(data.pool, folder, withhold=0.3, **TINY)
    return folder


def parts(folder):
    return sorted(Path(folder).glob("part-*.parquet"))


def kill_a_worker_once_started(killed):
    import ray

    wait_for(lambda: parts("scores"))
    alive = [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]
    killed.append(next(a["Pid"] for a in alive if "_Worker" in a["ActorClassName"]))
    os.kill(killed[0], signal.SIGKILL)


def test_the_same_rows_despite_a_killed_worker(address, encoder, monkeypatch):
    monkeypatch.setattr(shards, "IMAGES_A_SHARD", 25)
    write_classes("pool", 200, seed=7)
    Path("pool/broken.png").touch()
    probe, killed = Probe.load(encoder, precision="fp32", batch_size=1), []
    killer = threading.Thread(target=kill_a_worker_once_started, args=[killed])
    killer.start()
    summary = score_pool(probe, "pool", "scores", root=".", ray=address)
    killer.join()
    assert killed
    assert summary == score_pool(probe, "pool", "one.parquet")
    found, expected = (pq.read_table(path).to_pylist() for path in ("scores", "one.parquet"))
    # Groups need the whole pool, which no worker sees.
    assert found == [pytest.approx(row | {"group": None}, abs=1e-4) for row in expected]

    written = {part: part.stat().st_mtime_ns for part in parts("scores")}
    shutil.copy("pool/red/r000.png", "pool/red/z.png")
    assert score_pool(probe, "pool", "scores", root=".", ray=address).images == 602
    assert [part.stat().st_mtime_ns == written.get(part) for part in parts("scores")] == [
        True
    ] * 24 + [False]
    with pytest.raises(TauProbeError, match="another job"):
        score_pool(Probe.load(encoder, alpha=0.2), "pool", "scores", root=".", ray=address)


def test_a_failed_read_is_retried_and_select_takes_the_embeddings(address, encoder, data):
    shutil.make_archive("shard", "zip", data.novel)
    probe = Probe.load(encoder, precision="fp32")
    with failing_once(files(data.train)[0].read_bytes()) as url:
        pool = [data.test, url, "shard.zip"]
        summary = embed_pool(pool, "features", backbone=encoder, precision="fp32", ray=address)
        assert (summary.images, summary.unreadable) == (51, 0)
        picks = [
            [p.hash for p in select(each, 5, probe=probe).picks] for each in ("features", pool)
        ]
    assert picks[0] == picks[1]


def test_every_column_reaches_the_parts(address, encoder, data):
    columns = {"label": "a", "picked": "random"} | {name: f"my {name}" for name in METADATA}
    write_rows("pool.csv", [{"path": files(data.test)[0], **columns}])
    embed_pool("pool.csv", "features", backbone=encoder, precision="fp32", ray=address)
    assert pq.read_table("features", columns=list(columns)).to_pylist() == [columns]


@pytest.mark.parametrize(("error", "kept"), [("empty file", True), ("cannot read the file", False)])
def test_a_rerun_redoes_a_part_whose_reads_failed(error, kept):
    pq.write_table(pa.table({"error": ["", error]}), "part.parquet")
    assert shards.is_finished(Path("part.parquet")) == kept
