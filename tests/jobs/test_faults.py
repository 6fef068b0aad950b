"""Real processes, stopped part-way."""

import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from expected import near_duplicates, own_weights, tolerating, too_few_to_calibrate
from samples import COMMAND, TINY, files, rows, write_classes
from servers import wait_for

from tau_probe import Probe, merge_labels, run_scal, score_pool, train
from tau_probe.encode import cache
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import scored_chunks
from tau_probe.runtime.torch_runner import TorchRunner

# Runs a command, and kills it just before the nth file or folder takes its final name.
KILLED_AT_RENAME = """
import os, sys
from tau_probe_cli.main import run
left, replace = int(sys.argv[1]), os.replace
def dying(*names):
    global left
    if (left := left - 1) == 0:
        os.kill(os.getpid(), 9)
    replace(*names)
os.replace = dying
run(sys.argv[2:])
"""


def killed_at_rename(count, *arguments):
    command = [sys.executable, "-c", KILLED_AT_RENAME, str(count), *map(str, arguments)]
    assert subprocess.run(command).returncode == -signal.SIGKILL


@pytest.fixture(scope="module")
def encoder(data, tmp_path_factory):
    """A probe whose backbone loads quickly."""
    with tolerating(near_duplicates, too_few_to_calibrate):
        train(data.train, folder := tmp_path_factory.mktemp("encoder") / "probe", **TINY)
    return folder


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("many"), 300, seed=9)


def cached_images():
    return sum(file.entries for file in cache.describe(Path(".cache"))) // 2  # outputs an image


@too_few_to_calibrate
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_score_keeps_the_old_table_and_its_embeddings(stop, encoder, many, monkeypatch):
    score_pool(Probe.load(encoder), files(many)[:2], "scores.csv")
    before = Path("scores.csv").read_bytes()
    command = [*COMMAND, "score", many, "--probe", encoder, "--batch-size", "1"]
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: cached_images() >= 200, process)
    process.send_signal(stop)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert Path("scores.csv").read_bytes() == before
    score_pool(Probe.load(encoder, batch_size=1), many, "clean.csv")
    sizes, forward = [], TorchRunner._forward
    monkeypatch.setattr(
        TorchRunner, "_forward", lambda s, p, w: sizes.append(len(p)) or forward(s, p, w)
    )
    score_pool(Probe.load(encoder, batch_size=1, cache=True), many, "scores.csv")
    assert sum(sizes) <= 700
    assert rows("scores.csv") == rows("clean.csv")


def test_two_runs_share_a_cache(encoder, many):
    command = [*COMMAND, "score", many, "--probe", encoder, "--batch-size", "1", "--out"]
    processes = [
        subprocess.Popen([*command, out], stderr=subprocess.PIPE) for out in ("a.csv", "b.csv")
    ]
    assert not any(b"cache" in process.communicate()[1] for process in processes)
    assert rows("a.csv") == rows("b.csv")
    assert cached_images() == 900


@near_duplicates
@own_weights
@pytest.mark.parametrize("count", [1, 2, 5])
@too_few_to_calibrate
def test_a_killed_fit_leaves_the_old_probe(count, encoder, data, probe_folder, cli):
    shutil.copytree(probe_folder, "probe")
    killed_at_rename(count, "fit", data.pool, "--backbone", encoder)
    assert Probe.load("probe").info() == Probe.load(probe_folder).info()
    cli("fit", data.pool, "--backbone", encoder, warns="kept as probe-earlier-1,")
    assert Probe.load("probe-earlier-1").info() == Probe.load(probe_folder).info()
    assert Probe.load("probe").info()["images"] == 90


def test_killed_labels_lose_nothing(data):
    Path("labels.csv").write_text(before := f"path,label\n{files(data.pool)[0]},blue\n")
    Path("export.csv").write_text("path,label\nr001.png,red\n")
    killed_at_rename(1, "labels", "export.csv", "--pool", data.pool)
    assert Path("labels.csv").read_text() == before
    assert merge_labels("export.csv", data.pool).total == 2


@near_duplicates
@too_few_to_calibrate
@pytest.mark.parametrize("count", [5, 13, 19], ids=["first probe", "second batch", "second probe"])
def test_a_killed_run_resumes_to_the_same_result(count, data):
    recipe = {k: v for k, v in TINY.items() if k != "precision"} | {"rounds": 2, "budget": 20}
    Path("r.toml").write_text(
        "".join(f"{k} = {v}\n" for k, v in recipe.items()) + "warm_start = true"
    )
    killed_at_rename(count, "scal", data.pool, "--oracle", "--recipe", "r.toml")
    resumed, clean = (
        run_scal(data.pool, out, recipe="r.toml", oracle=True)[0] for out in ("run", "clean")
    )
    assert [r["loss"] for r in resumed.rounds] == pytest.approx([r["loss"] for r in clean.rounds])
    assert rows("run/round-02.csv") == rows("clean/round-02.csv")


def test_a_full_disk(encoder, many):
    Path("scores.csv").write_text("path\n")
    done = subprocess.run(
        [*COMMAND, "score", many, "--probe", encoder],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Cannot write scores.csv" in done.stderr
    assert "Traceback" not in done.stderr
    assert [path.read_text() for path in Path().glob("*.csv")] == ["path\n"]


def test_a_file_that_vanishes_after_it_was_listed(probe, data):
    paths = files(shutil.copytree(data.test, "pool"))
    reader = Reader(paths, labelled=False)
    paths[4].unlink()
    errors = [error for _, scores in scored_chunks(probe, reader) for error in scores.error]
    assert [row for row, error in enumerate(errors) if error] == [4]
