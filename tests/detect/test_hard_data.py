"""Data on which a threshold could be wrong in silence."""

import numpy as np
import pytest
import torch
from expected import duplicate_groups, some_strays, too_few_to_calibrate, uneven_flags
from samples import clusters

from tau_probe import Detector, Embeddings, Probe, TauProbeError, TauProbeWarning, evaluate


def frames(scenes, each, noise, random):
    repeated = np.repeat(scenes, each, axis=0)
    return repeated + noise * random.normal(size=repeated.shape)


@pytest.mark.parametrize(
    "each", [1, pytest.param(5, marks=duplicate_groups), pytest.param(20, marks=duplicate_groups)]
)
def test_bursts_keep_the_false_alarm_rate(each):
    rates = []
    for seed in range(3):
        random = np.random.default_rng(seed)
        detector = Detector().fit(frames(random.normal(size=(100, 64)), each, 0.01, random))
        rates.append(detector.score(random.normal(size=(1000, 64))).is_ood.mean())
        assert detector.calibration.size == 100
    assert 0.02 < np.mean(rates) < 0.08


@some_strays
def test_named_groups_stay_in_one_fold():
    random = np.random.default_rng(0)
    known = frames(random.normal(size=(100, 64)), 8, 0.6, random)  # too unlike to be found
    new = frames(random.normal(size=(1000, 64)), 1, 0.6, random)
    patients = Embeddings(known, groups=np.arange(100).repeat(8))
    assert Detector().fit(known).score(new).is_ood.mean() > 0.5
    assert Detector().fit(patients).score(new).is_ood.mean() < 0.1


def test_a_few_tight_kinds_are_not_taken_for_bursts():
    random = np.random.default_rng(0)
    kinds = random.normal(size=(3, 64))
    with pytest.warns(TauProbeWarning, match="near-duplicates of just 3 pictures"):
        detector = Detector().fit(frames(kinds, 50, 0.1, random))
    assert detector.calibration.size == 150
    assert detector.score(frames(kinds, 20, 0.2, random)).is_ood.all()


@uneven_flags
@pytest.mark.parametrize("labelled", [True, False])
def test_strays_are_named_and_hide_nothing(labelled):
    known, strays = clusters(100, seed=0, classes=range(5)), clusters(15, seed=1, classes=(9,))
    mixed = Embeddings.concatenate([known, strays.labelled(["c0", "c1", "c2"] * 5)])
    mixed = mixed if labelled else mixed.labelled([None] * len(mixed))
    new = clusters(100, seed=2, classes=(9,))
    with pytest.warns(TauProbeWarning, match="look like strays"):
        detector = Detector("knn:k=3").fit(mixed)
    assert set(strays.paths) <= set(detector.model.summary.strays)
    assert len(detector.model.summary.strays) < 15 + 0.02 * 500
    assert detector.score(new).is_ood.mean() > 0.95
    assert Detector("knn:k=3", keep_strays=True).fit(mixed).score(new).is_ood.mean() < 0.6


def test_a_rare_class_is_shown_and_held():
    known = Embeddings.concatenate(
        [clusters(500, 0, classes=(0, 1)), clusters(22, 1, classes=(2,))]
    )
    new = clusters(500, seed=2, classes=(2,))
    with pytest.warns(TauProbeWarning, match=r"c2 \(\d+ of 22\).*per_class=True"):
        pooled = Probe.fit_features(known, scorer="knn:k=15")
    count, total = evaluate(pooled, new)["classification"][0]["flagged_by_class"]["c2"]
    assert count / total > 0.15
    held = Probe.fit_features(known, scorer="knn:k=15", per_class=True)
    assert held.score_features(new).is_ood.mean() < 0.09
    assert held.score_features(clusters(50, seed=3, classes=(5, 6))).is_ood.all()


def test_p_values_by_class_hand_worked():
    from tau_probe.detect.conformal.p_values import p_values_by_class

    scores, classes = torch.tensor([1.0, 2, 3, 8]), torch.tensor([0, 0, 0, 1])
    found = p_values_by_class(
        scores, classes, torch.tensor([2.0, 7, 9]), torch.tensor([0, 1, 1]), 3
    )
    # Class 1 is too small: below its one score p is 2 / 2, and above it the pooled 1 / 5.
    assert found.tolist() == pytest.approx([3 / 4, 1, 1 / 5])


@too_few_to_calibrate
def test_confidence_with_two_images_a_class():
    def noisy(each, seed):
        found = clusters(each, seed, classes=range(5))
        noise = torch.randn(found.features.shape, generator=torch.Generator().manual_seed(seed))
        found.features += 4 * noise
        return found

    test, gaps = noisy(100, 99), []
    for seed in range(5):
        found = Detector().fit(noisy(2, seed)).score(test)
        gaps.append(found.confidence.mean() - np.mean(np.array(found.label) == test.labels))
    assert abs(np.mean(gaps)) < 0.15  # Folds that leave one class short give 0.34.


def test_near_duplicates_of_fitted_images_are_no_test(feature_probe):
    copies = clusters(50, seed=0)
    copies.features += 0.02 * clusters(50, seed=7).features
    with pytest.raises(TauProbeError, match="near-duplicates of fitted ones"):
        evaluate(feature_probe, copies)
    with pytest.warns(TauProbeWarning, match="5 of the test images are near-duplicates"):
        found = evaluate(feature_probe, Embeddings.concatenate([copies[:5], clusters(20, seed=1)]))
    assert found["id_images"] == 60
