"""Which jobs build a graph, and what happens when one cannot be built."""

import logging
import shutil
import threading
import warnings
from pathlib import Path

import pytest
import torch
from expected import own_weights
from samples import files, rows

from tau_probe import Probe, TauProbeWarning, score_pool
from tau_probe.backbones import loader
from tau_probe.backbones.adapters import timm as timm_adapter
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import MIN_IMAGES_FOR_GRAPH, Reader
from tau_probe.runtime import kept_graph


def kept_graphs():
    return list(Path(".cache").glob("graph-*/model.onnx"))


def tar_of(folder):
    """Compressed, so that its images cannot be counted beforehand."""
    return Path(shutil.make_archive(Path(folder).name, "gztar", folder))


@pytest.fixture
def fresh(probe_folder):
    return lambda **options: Probe.load(probe_folder, device="cpu", precision="fp32", **options)


@pytest.fixture
def builds(monkeypatch):
    """One entry for each time that an encoder is asked to build its graph."""
    asked = []
    monkeypatch.setattr(Encoder, "build_graph", lambda encoder: asked.append(encoder))
    return asked


@pytest.mark.parametrize(
    ("images", "options", "expected"),
    [
        (lambda pool: files(pool)[0], {}, 0),
        (lambda pool: (2 * files(pool))[: MIN_IMAGES_FOR_GRAPH - 1], {}, 0),
        (lambda pool: (2 * files(pool))[:MIN_IMAGES_FOR_GRAPH], {}, 1),
        (tar_of, {}, 1),
        (lambda pool: iter(files(pool)[:2]), {}, 1),
        (lambda pool: iter(files(pool)[:2]), {"warm_up": False}, 0),
    ],
    ids=["one image", "99 files", "100 files", "tar", "iterator", "switched off"],
)
def test_a_reader_warms_up_unless_its_job_is_known_to_be_small(
    images, options, expected, builds, fresh, data
):
    Reader(images(data.pool), labelled=False, **options).warm_up(fresh(cache=True).encoder)
    assert len(builds) == expected


def test_with_no_cache_it_takes_a_larger_job(builds, fresh, data):
    for copies, expected in ((11, 0), (12, 1)):  # of 90 files
        Reader(copies * files(data.pool), labelled=False).warm_up(fresh().encoder)
        assert len(builds) == expected


def test_embed_patches_and_stored_features_build_nothing(builds, fresh, data):
    encoder = fresh().encoder
    stored = encoder.embed(iter(2 * files(data.pool)))
    Reader([stored, files(data.pool)[0]], labelled=False).read(encoder, Request())
    Reader(iter(files(data.pool)[:2]), labelled=False).read(encoder, Request({"patches"}))
    assert builds == []


def test_a_service_gets_the_graph_by_warming_up(small_graphs, ran, fresh, data):
    probe, image = fresh(cache=True), files(data.test)[0]
    expected = fresh().score(image).score
    assert (ran, kept_graphs()) == ({"graph": 0, "torch": 1}, [])
    assert probe.encoder.warm_up() is probe.encoder
    # The check against torch's outputs, and then the warm-up's own image.
    assert (ran, len(kept_graphs())) == ({"graph": 2, "torch": 1}, 1)
    assert probe.score(image).score == pytest.approx(expected, abs=1e-2)
    assert ran == {"graph": 3, "torch": 1}


def test_a_service_with_no_cache_writes_nothing_and_keeps_its_logs(
    small_graphs, ran, probe_folder, data, monkeypatch, caplog, capfd
):
    def host():
        logging.getLogger("service").warning("a request")
        logging.warning("another")
        warnings.warn("its own", stacklevel=1)

    def export(*arguments, usual=torch.onnx.export, **options):
        (thread := threading.Thread(target=host)).start()
        thread.join()
        return usual(*arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", export)
    probe = Probe.load(probe_folder, device="cpu", precision="bf16")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        probe.warm_up().score(files(data.test)[:3])
    assert (ran["torch"], list(Path().iterdir())) == (0, [])
    logged = [each.message for each in caplog.records if each.levelno > logging.DEBUG]
    assert logged == ["a request", "another"]
    assert [str(each.message) for each in warned] == ["its own"]
    assert capfd.readouterr() == ("", "")


def test_a_library_that_logs_to_the_root_does_not_configure_it(fresh, data, monkeypatch):
    def load(origin, usual=timm_adapter.load):
        logging.warning("as open_clip and ONNX Runtime's quantiser do")
        return usual(origin)

    monkeypatch.setattr(timm_adapter, "load", load)
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        fresh().score(files(data.test)[0])
        assert (logging.root.handlers, logging.root.filters) == ([], [])


@own_weights
@pytest.mark.parametrize("packed", [Path, tar_of], ids=["folder", "tar"])
def test_fit_and_score_run_on_the_graph(
    packed, small_graphs, ran, cli, data, backbone, monkeypatch
):
    for folder in (data.train, data.pool):  # Their files share names.
        for path in files(folder):
            Path("known", path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path("known", path.parent.name, f"{folder.name}-{path.name}"))
    for folder in (data.pool, data.novel):
        shutil.copytree(folder, "pool", dirs_exist_ok=True)
    known, pool = packed("known"), packed("pool")
    options = "--device cpu --precision fp32 --no-cache"
    monkeypatch.setattr("tau_probe.encode.reader._MIN_IMAGES_WITH_NO_CACHE", 100)

    cli("fit", known, "--backbone", backbone, options)
    assert ran["graph"] >= 150
    said = cli("score", pool, "--out graph.csv", options).err
    assert said.count("Running on") == said.count("Running on cpu with ONNX Runtime in fp32.") == 1
    assert not Path(".cache").exists()
    assert ran["graph"] >= 150 + 110
    assert ran["torch"] == 0

    monkeypatch.setenv("TAU_PROBE_ENGINE", "torch")
    cli("fit", known, "--out on-torch --backbone", backbone, options)
    cli("score", pool, "--probe on-torch --out torch.csv", options)
    assert ran["torch"] == 150 + 110
    found, expected = rows("graph.csv"), rows("torch.csv")
    for column in ("path", "label", "is_ood"):
        assert [row[column] for row in found] == [row[column] for row in expected]
    assert [float(row["score"]) for row in found] == pytest.approx(
        [float(row["score"]) for row in expected], rel=1e-3, abs=1e-2
    )


@pytest.mark.parametrize("min_weights", [0, 10**9], ids=["with a graph", "too small for one"])
def test_a_cached_rerun_does_not_load_the_backbone(min_weights, fresh, data, ran, monkeypatch):
    monkeypatch.setattr(kept_graph, "MIN_WEIGHTS", min_weights)
    score_pool(fresh(cache=True), pool := tar_of(data.test), "first.csv")
    assert len(kept_graphs()) == (0 if min_weights else 1)
    before = dict(ran)
    monkeypatch.setattr(loader, "from_spec", None)
    score_pool(fresh(cache=True), pool, "again.csv")
    assert (rows("again.csv"), ran) == (rows("first.csv"), before)


def test_a_backbone_that_cannot_be_exported_runs_on_torch(small_graphs, ran, fresh, monkeypatch):
    attempts = []

    def export(*_, **__):
        attempts.append(1)
        raise RuntimeError("no such operator")

    monkeypatch.setattr(torch.onnx, "export", export)
    for _ in range(2):
        with pytest.warns(TauProbeWarning, match=r"cannot be exported.*no such operator"):
            fresh(cache=True).encoder.warm_up()
    assert (ran, len(attempts)) == ({"graph": 0, "torch": 2}, 1)


def test_an_unwritable_cache_runs_on_torch(small_graphs, ran, fresh, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TAU_PROBE_CACHE", "file/below")
    with pytest.warns(TauProbeWarning, match="cannot be kept in file/below.*TAU_PROBE_CACHE"):
        fresh(cache=True).encoder.warm_up()
    assert ran == {"graph": 0, "torch": 1}
