import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import TINY, files, fill_in, rows

from tau_probe import Probe, TauProbeError, compare_runs, run_scal
from tau_probe.training.scal import shifts
from tau_probe.training.scal.pool import long_tail_counts

SMALL = {**TINY, "rounds": 2, "budget": 20}


@pytest.mark.parametrize(
    "strategy", ["featuresim", "fre", "random", "entropy", "coreset", "learning-loss", "bald"]
)
def test_each_strategy(strategy, data):
    measures = {"test": data.test, "ood": data.novel, "shift": data.train}
    (run,) = run_scal(data.pool, oracle=True, strategy=strategy, bald_passes=3, **measures, **SMALL)
    picked = rows("run/round-01.csv") + rows("run/round-02.csv")
    assert len({row["path"] for row in picked}) == 40
    assert all(row["label"] == Path(row["path"]).parent.name for row in picked)
    assert Counter(row["picked"] for row in picked)[strategy] == (
        40 if strategy == "random" else 18
    )
    last = run.rounds[-1]
    names = ("accuracy", "ece", "nll", "brier", "sampling_bias", "query_seconds", "shift_ece")
    assert np.isfinite([last["auroc"]["novel"], *(last[name] for name in names)]).all()
    fitted = Probe.load("run/probe").detector.fitted_images.identities()
    withheld = {content for query in run.queries for content in query["withheld"]}
    assert (len(fitted), len(withheld), fitted & withheld) == (36, 4, set())


def test_people_label_between_calls(cli, data):
    start = "--rounds 2 --budget 12 --epochs 2 --set width=4 --format folder"
    assert "round-01.csv" in cli("scal", data.pool, start).err
    first = rows("run/round-01.csv")
    assert {row["label"] for row in first} == {""}
    assert len(files("run/round-01")) == 12
    cli("scal", data.pool)
    assert rows("run/round-01.csv") == first
    fill_in("run/round-01.csv")
    assert "round-02.csv" in cli("scal", data.pool).err
    fill_in("run/round-02.csv")
    assert "has budget = 12" in cli("scal", data.pool, "--budget 5", code=1).err
    assert "round-03.csv" in cli("scal", data.pool, "--rounds 3").err
    assert [row["labels"] for row in json.loads(cli("compare run --json").out)] == [12, 24]


def test_seeds_generated_shifts_and_the_report(data):
    options = {"test": data.test, "shift_images": 2, "imbalance": 2, "report": "r.html"}
    runs = run_scal(data.pool, oracle=True, seeds=2, **options, **SMALL)
    assert rows("run/seed-0/round-01.csv") != rows("run/seed-1/round-01.csv")
    assert len(runs[0].rounds[0]["shifts"]) == 80
    assert len(compare_runs(["run"])) == 4
    page = Path("r.html").read_text()
    assert all(
        text in page for text in ("generated", "By shift severity", "Picks", "93.69", "1.373")
    )


def test_the_official_shift_files(data):
    from tau_probe.backbones.from_encoder import scratch_preprocessing

    Path("c").mkdir()
    np.save("c/labels.npy", np.tile([0, 9], 5))
    for kind in shifts.TYPES:
        np.save(f"c/{kind}.npy", np.arange(10, dtype=np.uint8).repeat(3072).reshape(10, 32, 32, 3))
    third = list(shifts.official("c", 100, scratch_preprocessing(32)))[2]
    assert (third.severity, third.images.about.labels) == (3, ["airplane", "truck"])
    assert third.images.pixels()[:, 0, 0, 0].tolist() == [4, 5]
    with pytest.raises(TauProbeError, match="--test lacks"):
        run_scal(data.pool, oracle=True, test=data.test, shift="c", **SMALL)


def test_the_long_tail_has_the_papers_size():
    counts = long_tail_counts(5000, 10, 50)
    assert (counts[0], counts[-1], sum(counts)) == (5000, 100, 13_996)


def test_a_torchvision_set_is_a_pool(data, monkeypatch):
    class Downloaded(list):
        classes = ("blue", "green", "red")

        def __init__(self, root, train, download):
            self += [(Image.open(p), self.classes.index(p.parent.name)) for p in files(data.pool)]

    monkeypatch.setattr("torchvision.datasets.CIFAR10", Downloaded)
    run_scal("torchvision://cifar10/train", oracle=True, **SMALL)
    assert Probe.load("run/probe").classes == ["blue", "green", "red"]
