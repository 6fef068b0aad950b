from dataclasses import replace

import numpy as np
import pytest
import torch
from expected import tolerate, too_few_to_calibrate
from scipy.stats import binomtest

from tau_probe import Detector, Embeddings
from tau_probe.active.accuracy import estimate_accuracy


def overlapping(count, seed):
    random = np.random.default_rng(seed)
    targets, features = random.integers(3, size=count), random.normal(size=(count, 8))
    features[:, :3] += np.diag([2.5, 2.5, 6])[targets]
    return Embeddings(features, labels=targets)


def test_a_random_sample_gets_wilsons_interval():
    found = estimate_accuracy(overlapping(60, seed=0))
    interval = binomtest(round(60 * found.value), 60).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(interval), abs=1e-4)
    assert [count for count, _ in found.curve] == [15, 30, 45, 60]
    assert found.by_class["2"] == max(found.by_class.values())


@tolerate(".* were chosen by a selection strategy")
@too_few_to_calibrate
def test_the_pool_corrects_for_hard_picks():
    pool, test = overlapping(2000, seed=1), overlapping(2000, seed=2)
    between = (pool.features[:, 0] - pool.features[:, 1]).abs() + 9 * (pool.features[:, 2] > 3)
    rows = torch.cat([torch.arange(30), 30 + between[30:].argsort()[:350:5]])
    labelled = replace(pool[rows], picked=["margin"] * 100)
    truth = np.mean(np.array(Detector("msp").fit(labelled).score(test).label) == test.labels)
    alone, corrected = (estimate_accuracy(labelled, p, curve=False) for p in (None, pool))
    assert alone.high < truth
    assert "hard images" in alone.lines()[0]
    assert corrected.low < truth < corrected.high
    assert abs(corrected.value - truth) < 0.06
    assert min(corrected.by_class, key=corrected.by_class.get) != "2"


def test_too_few_labels_give_no_estimate():
    assert estimate_accuracy(overlapping(9, seed=0)) is None
    assert estimate_accuracy(overlapping(20, seed=0).labelled(["a"] * 20)) is None
    assert estimate_accuracy(overlapping(12, seed=0).labelled(range(12))) is None


def test_the_curve_is_not_read_until_it_can_be():
    pool = overlapping(1000, seed=1)
    few, many = (estimate_accuracy(overlapping(count, seed=0), pool) for count in (38, 600))
    assert (few.trend, many.trend) == ("early", "level")
    assert "too early to tell" in few.lines()[-1]
    assert "too early" not in many.lines()[-1]
    pairs = zip(many.curve, many.band, strict=True)
    assert all(low < value < high for (_, value), (low, high) in pairs)


def test_a_curve_that_still_rises():
    def wide(count, seed):  # So many noisy dimensions take many labels to average out.
        random = np.random.default_rng(seed)
        targets, features = random.integers(2, size=count), random.normal(size=(count, 400))
        return Embeddings(features + 0.1 * targets[:, None], labels=targets)

    labelled = replace(wide(600, seed=2), picked=["random"] * 600)
    assert estimate_accuracy(labelled, wide(1000, seed=1)).trend == "rising"
