import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import near_duplicates, too_few_to_calibrate
from PIL import Image
from samples import TINY, files, fill_in, rows
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy

from tau_probe import Probe, TauProbeError, compare_runs, run_scal
from tau_probe.backbones.dropout import mutual_information, with_dropout_on
from tau_probe.runtime.settings import Runtime
from tau_probe.training.recipe import resolve
from tau_probe.training.scal import shifts
from tau_probe.training.scal.pool import long_tail_counts
from tau_probe.training.trainer import Trainer

SMALL = {**TINY, "rounds": 2, "budget": 20}


def offered(table):
    return [str((Path(table).parent / row["path"]).resolve()) for row in rows(table)]


def informativeness(strategy, probe, pool, labelled):
    """What each strategy should favour, worked out here from round 1's network."""
    features, extras = pool.features, pool.extras
    if strategy == "entropy":
        return torch.special.entr(extras["logits"].softmax(1)).sum(1)
    if strategy == "learning-loss":
        return extras["predicted_loss"][:, 0]
    if strategy == "coreset":
        return torch.cdist(features, labelled.features).amin(1)
    if strategy == "bald":
        backbone = probe.encoder.backbone()
        noisy = with_dropout_on(backbone)
        pixels = [backbone.spec.preprocessing(Image.open(path)) for path in pool.paths]
        batch = torch.from_numpy(np.stack(pixels))
        return mutual_information(
            torch.stack([noisy(batch)["logits"] for _ in range(20)]).softmax(2)
        )
    found = probe.score_features(pool)  # SCAL ranks within each predicted class.
    pairs = list(zip(found.label, found.scores[strategy], strict=True))
    return [-sum(other == label and s > score for other, s in pairs) for label, score in pairs]


@too_few_to_calibrate
@pytest.mark.parametrize(
    ("strategy", "frozen"),
    [(name, True) for name in ("featuresim", "fre", "entropy", "coreset", "learning-loss", "bald")]
    + [("learning-loss", False), ("bald", False)],  # Only these two depend on the kind of network.
)
def test_each_strategy_asks_about_what_it_ranks_highest(strategy, frozen, data, backbone):
    settings = {**TINY, "epochs": 6, "budget": 15, "withhold": 0.0, "bald_passes": 20}
    if frozen:
        settings |= {"backbone": backbone, "head_width": 32, "views": 0, "bald_passes": 100}
    run_scal([data.pool, data.novel], oracle=True, strategy=strategy, rounds=1, **settings)
    probe, asked = Probe.load("run/probe", precision="fp32"), offered("run/round-01.csv")
    run_scal([data.pool, data.novel], strategy=strategy, rounds=2, **settings)
    rest = [str(p) for p in files(data.pool) + files(data.novel) if str(p) not in asked]
    torch.manual_seed(0)
    values = informativeness(strategy, probe, probe.encoder.embed(rest), probe.encoder.embed(asked))
    picked = np.isin(rest, offered("run/round-02.csv"))
    assert picked.sum() == 15
    assert roc_auc_score(picked, values) > 0.75


@too_few_to_calibrate
def test_a_baseline_is_trained_with_cross_entropy_and_judged_by_its_own_head(data):
    measures = {"test": data.test, "ood": data.novel, "shift": data.train}
    (run,) = run_scal(
        data.pool, oracle=True, strategy="random", **measures, **SMALL | {"withhold": 0.0}
    )
    assert run.recipe["objective"] == "cross-entropy"
    probe, last = Probe.load("run/probe", precision="fp32"), run.rounds[-1]
    for prefix, folder in (("", data.test), ("shift_", data.train)):
        logits = probe.encoder.embed(folder).extras["logits"]
        truth = torch.tensor([probe.classes.index(path.parent.name) for path in files(folder)])
        assert last[f"{prefix}accuracy"] == pytest.approx(
            float((logits.argmax(1) == truth).float().mean())
        )
        assert last[f"{prefix}nll"] == pytest.approx(float(cross_entropy(logits, truth)), abs=1e-3)
    entropies = [
        torch.special.entr(probe.encoder.embed(folder).extras["logits"].softmax(1)).sum(1)
        for folder in (data.test, data.novel)
    ]
    expected = roc_auc_score([0] * 30 + [1] * 20, torch.cat(entropies))
    assert last["auroc"]["novel"] == pytest.approx(expected, abs=0.01)


@near_duplicates
@too_few_to_calibrate
def test_a_chosen_objective_stays_and_withheld_images_are_not_trained_on(data):
    run_scal(
        data.pool, oracle=True, strategy="entropy", objective="supcon", **SMALL | {"rounds": 1}
    )
    (run,) = run_scal(data.pool, oracle=True, rounds=2)
    assert run.recipe["objective"] == "supcon"
    picked = rows("run/round-01.csv") + rows("run/round-02.csv")
    assert len({row["path"] for row in picked}) == 40
    assert all(row["label"] == Path(row["path"]).parent.name for row in picked)
    assert Counter(row["picked"] for row in picked) == {"random": 22, "entropy": 18}
    fitted = Probe.load("run/probe").detector.model.fitted_images.identities()
    withheld = {content for query in run.queries for content in query["withheld"]}
    assert (len(fitted), len(withheld), fitted & withheld) == (36, 4, set())


@near_duplicates
@too_few_to_calibrate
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
    assert "featuresim" in cli("compare run").out
    assert [row["labels"] for row in json.loads(cli("compare run --json").out)] == [12, 24]


@near_duplicates
@too_few_to_calibrate
def test_seeds_generated_shifts_and_the_report(data):
    options = {"test": data.test, "shift_images": 1, "imbalance": 2, "report": "r.html"}
    runs = run_scal(data.pool, oracle=True, seeds=2, **options, **SMALL)
    assert rows("run/seed-0/round-01.csv") != rows("run/seed-1/round-01.csv")
    assert len(runs[0].rounds[0]["shifts"]) == 80
    assert len(compare_runs(["run"])) == 4
    page = Path("r.html").read_text()
    assert all(text in page for text in ("generated", "By shift severity", "Picks"))


def test_the_official_shift_files(data, backbone):
    Path("c").mkdir()
    np.save("c/labels.npy", np.tile([0, 9], 5))
    for kind in shifts.TYPES:
        np.save(f"c/{kind}.npy", np.arange(10, dtype=np.uint8).repeat(3072).reshape(10, 32, 32, 3))
    trainers = [
        Trainer(resolve(None, s), Runtime()) for s in ({"width": 4}, {"backbone": backbone})
    ]
    third, embedded = (next(islice(shifts.official("c", 100, t), 2, None)) for t in trainers)
    for each in (third, embedded):
        assert (each.severity, each.images.about.labels) == (3, ["airplane", "truck"])
    assert third.images.pixels()[:, 0, 0, 0].tolist() == [4, 5]
    assert [item.content.getpixel((0, 0))[0] for item in embedded.images.items] == [4, 5]
    with pytest.raises(TauProbeError, match="`test` lacks"):
        run_scal(data.pool, oracle=True, test=data.test, shift="c", **SMALL)


def test_the_long_tail_has_the_papers_size():
    counts = long_tail_counts(5000, 10, 50)
    assert (counts[0], counts[-1], sum(counts)) == (5000, 100, 13_996)


@near_duplicates
@too_few_to_calibrate
def test_a_torchvision_set_is_a_pool(data, monkeypatch):
    class Downloaded(list):
        classes = ("blue", "green", "red")

        def __init__(self, root, train, download):
            self += [(Image.open(p), self.classes.index(p.parent.name)) for p in files(data.pool)]

    monkeypatch.setattr("torchvision.datasets.CIFAR10", Downloaded)
    run_scal("torchvision://cifar10/train", oracle=True, **SMALL)
    assert Probe.load("run/probe").classes == ["blue", "green", "red"]
