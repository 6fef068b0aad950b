"""What released versions stored must keep opening. Add folders to frozen/; never change one."""

import json
import shutil
from pathlib import Path

import pytest
from expected import too_few_to_calibrate, unreliable_tau
from samples import clusters, rows

from tau_probe import Detector, Probe, TauProbeError, compare_runs, merge_labels, run_scal, scorers
from tau_probe.probe.migrations.scorers_v1 import AutoV1

FROZEN = Path(__file__).with_name("frozen")


@pytest.fixture(autouse=True)
def _first_release(_own_folders):
    shutil.copytree(FROZEN / "v1", ".", dirs_exist_ok=True)


def load(folder):
    return Probe.load(folder, precision="int8" if any(folder.glob("graph-*")) else "fp32")


@too_few_to_calibrate
@pytest.mark.parametrize("release", sorted(FROZEN.iterdir()), ids=lambda path: path.name)
def test_probes_score_as_they_did(release):
    for folder, expected in json.loads((release / "expected.json").read_text()).items():
        probe = load(release / folder)
        queries = (
            release / "queries.npz"
            if probe.encoder is None
            else ["query-red.png", "query-noise.png"]
        )
        found = probe.score(queries)
        for name in expected.keys() - {"scores"}:
            assert list(getattr(found, name)) == expected[name]
        assert found.scores == {
            k: pytest.approx(v, rel=0.01, abs=2e-3) for k, v in expected["scores"].items()
        }


@unreliable_tau
@pytest.mark.parametrize("folder", ["v2/probe", "v2-int8/probe"])
def test_probes_take_more_images_and_are_saved_again(folder):
    (updated := load(FROZEN / folder).update("query-red.png", ["red"])).save("again")
    again = load(Path("again"))
    assert again.info()["images"] == 25
    assert list(again.score("images").records()) == list(updated.score("images").records())


@pytest.mark.parametrize("name", ["features.npz", "features.parquet"])
def test_embeddings(name):
    probe = Probe.load("probe", precision="fp32")
    stored, fresh = probe.score(name), probe.score("images")
    assert stored.path == fresh.path
    assert stored.scores["energy"] == pytest.approx(fresh.scores["energy"], abs=0.01)


def test_a_label_table_takes_more_labels():
    before = rows("labels.csv")
    assert merge_labels("run/round-02.csv", "images").total == 18
    assert rows("labels.csv")[:9] == before


@too_few_to_calibrate
def test_a_run_goes_on():
    assert [row["labels"] for row in compare_runs(["run"], report="r.html")] == [9, 18]
    assert len(run_scal("images", oracle=True, rounds=3)[0].rounds) == 3


def test_a_first_format_probe_is_saved_again_whole():
    (before := Probe.load("probe", precision="fp32")).save("again")
    after = Probe.load("again", precision="fp32")
    assert list(after.score("images").records()) == list(before.score("images").records())
    with pytest.raises(TauProbeError, match="tau-probe calibrate"):
        Probe.load("again", coverage=0.9)
    with pytest.raises(TauProbeError, match="cannot be updated"):
        after.update("query-noise.png", ["noise"])


def test_a_first_format_auto_is_refitted_as_todays():
    updated = Detector({"auto": AutoV1(["cosine", "energy"])}).fit(clusters(20, seed=0))
    assert type(updated.scorers["auto"]) is scorers.Auto
