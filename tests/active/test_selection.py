import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import some_strays, uneven_flags
from PIL import Image
from samples import clusters, files, rows

from tau_probe import Embeddings, Probe, TauProbeWarning, select, simulate
from tau_probe.active.strategies import STRATEGIES
from tau_probe.active.strategies.base import Candidates
from tau_probe.active.strategies.herding import lazy_greedy


def pool_with_signals():
    pool = clusters(40, seed=1)
    pool.extras = dict.fromkeys(("bald", "predicted_loss"), pool.features[:, :1])
    return pool


def classes_of(selection):
    return Counter(int(pick.path.split("-")[1]) for pick in selection.picks)


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "bald"])
def test_contract(name, feature_probe):
    """bald runs a network, so the tests of `scal` cover it."""
    pool, options = pool_with_signals(), {"probe": feature_probe, "strategy": name, "seed": 3}
    picks = select(pool, 15, **options).picks
    assert len({pick.path for pick in picks}) == 15
    assert [pick.rank for pick in picks] == list(range(1, 16))
    assert all(pick.reason and pick.predicted and pick.picked == name for pick in picks)
    assert all(pool.paths[pick.index] == pick.path for pick in picks)
    assert select(pool.labelled(["other"] * 120), 15, **options).picks == picks
    with pytest.warns(TauProbeWarning, match="only 7 images"):
        assert len(select([pool[:7], pool[:7]], 15, **options).picks) == 7


@pytest.mark.parametrize("name", ["auto", "herding", "coreset"])
def test_a_cold_start_finds_every_class(name):
    pool = clusters(30, seed=1, classes=range(6))
    assert len(classes_of(select(pool, 6, strategy=name))) == 6


def choose(name, budget, features, covered=(), **others):
    features = torch.tensor(features, dtype=torch.float32)
    covered = torch.tensor(covered, dtype=torch.float32).reshape(-1, features.shape[1])
    candidates = Candidates(features, covered, **{k: torch.tensor(v) for k, v in others.items()})
    return [
        p.row
        for p in STRATEGIES[name]().choose(candidates, budget, torch.Generator().manual_seed(0))
    ]


def test_hand_worked_picks():
    line = [[1], [4], [9], [10]]
    assert choose("coreset", 2, line, covered=[0]) == [3, 1]
    doubts = [[0.9, 0.05, 0.05], [0.5, 0.5, 0.0], [0.4, 0.3, 0.3], [0.1, 0.8, 0.1]]
    assert choose("margin", 2, line, probabilities=doubts) == [1, 2]
    assert choose("entropy", 2, line, probabilities=doubts) == [2, 1]
    assert choose("badge", 1, line, probabilities=doubts) == [2]  # the longest gradient
    # Row 3 is alone in its class, so it comes second; that class then passes its share on.
    assert choose("featuresim", 3, line, probabilities=doubts, signal=[7.0, 9.0, 8.0, 1.0]) == [
        1,
        3,
        2,
    ]


def test_lazy_greedy_is_plain_greedy():
    random = np.random.default_rng(0)
    points, weights = random.normal(size=(300, 4)), random.random(300)
    kernel, coverage, expected = (
        np.exp(-((points[:, None] - points) ** 2).sum(2)),
        np.zeros(300),
        [],
    )
    for _ in range(20):
        expected.append(int((np.maximum(kernel - coverage, 0) @ weights).argmax()))
        coverage = np.maximum(coverage, kernel[expected[-1]])
    assert (
        lazy_greedy(torch.tensor(kernel), torch.tensor(weights), torch.zeros(300).double(), 20)
        == expected
    )


@some_strays
def test_auto_explores_a_little_and_learns_what_junk_is(feature_probe):
    pool = Embeddings.concatenate([clusters(100, seed=1), clusters(300, seed=2, classes=(7,))])
    assert 1 <= classes_of(select(pool, 40, probe=feature_probe))[7] <= 2
    assert classes_of(select(pool, 40, probe=feature_probe, explore=0))[7] == 0
    junk = clusters(2, seed=3, classes=(7,)).labelled(["_junk"] * 2)
    wiser = Probe.fit_features(Embeddings.concatenate([clusters(50, seed=0), junk]))
    assert wiser.classes == feature_probe.classes
    for name in ("auto", "featuresim"):
        assert classes_of(select(pool, 40, probe=wiser, strategy=name))[7] == 0


@some_strays
@uneven_flags
def test_an_unlabelled_class_is_found_among_junk():
    pool = Embeddings.concatenate(
        [clusters(60, seed=1, classes=range(4)), clusters(400, seed=2, classes=(7,))]
    )
    pool = pool.labelled([label.replace("c7", "_junk") for label in pool.labels])
    labelled, rounds = clusters(50, seed=0), []
    for _ in range(2):
        picks = select(pool, 20, probe=Probe.fit_features(labelled)).picks
        answered = pool[[pick.index for pick in picks]]
        labelled = Embeddings.concatenate([labelled, answered])
        rounds.append(Counter(answered.labels))
    assert (rounds[0]["c3"], rounds[0]["_junk"]) == (2, 2)
    assert rounds[1]["c3"] >= 8
    assert rounds[1]["_junk"] == 0


def test_a_pool_beyond_the_limit_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr("tau_probe.jobs.select._MAX_CANDIDATES", 300)
    pool = replace(clusters(2000, seed=1), labels=[])
    found = select(pool, 9)
    assert (found.images, found.candidates, len(classes_of(found))) == (6000, 300, 3)
    assert all(pool.paths[pick.index] == pick.path for pick in found.picks)


def test_seen_images_and_copies_are_never_offered(cli, data, probe_folder):
    Path("pool").mkdir()
    fresh = files(data.pool)[::20]
    for number, path in enumerate([files(data.train)[0], *fresh, fresh[1]]):
        shutil.copy(path, f"pool/{number}.png")
    Image.open(fresh[2]).save("pool/resaved.bmp")
    Path("sent.csv").write_text(f"path\n{fresh[0]}\n")
    cli(
        "select pool --budget 20 --exclude sent.csv --random-share 0.1 --probe",
        probe_folder,
        warns="only 4 images",
    )
    table = rows("selected.csv")
    assert list(table[0])[:5] == ["path", "label", "rank", "predicted", "reason"]
    assert Counter(row["picked"] for row in table) == {"auto": 2, "random": 2}
    assert not {"pool/0.png", "pool/1.png"} & {row["path"] for row in table}


def test_simulate():
    pool, test = (clusters(25, seed, classes=range(10)) for seed in (1, 2))
    found = simulate(
        pool, test, budget=10, rounds=2, strategy="auto,tau", seeds=2, out="s.csv", report="s.html"
    )
    assert len(found) == len(rows("s.csv")) == 12
    first = {row["strategy"]: row for row in found if row["round"] == 1}
    assert first["auto"]["accuracy"] > first["random"]["accuracy"]
    assert first["auto"]["sampling_bias"] < first["random"]["sampling_bias"]
    assert "labels saved" in Path("s.html").read_text()
