"""Data on which a threshold could be wrong in silence."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from expected import (
    class_of_one,
    own_weights,
    some_strays,
    tolerating,
    too_few_to_calibrate,
    uneven_flags,
)
from PIL import Image
from samples import clusters, encoded, files, write_rows

from tau_probe import Detector, Embeddings, Probe, TauProbeError, TauProbeWarning, evaluate


def frames(scenes, each, noise, random):
    repeated = np.repeat(scenes, each, axis=0)
    return repeated + noise * random.normal(size=repeated.shape)


@pytest.mark.parametrize("each", [1, 5, 20])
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
    order = random.permutation(800)  # In order, they would be found as runs.
    patients = Embeddings(known[order], groups=np.arange(100).repeat(8)[order])
    assert Detector().fit(known).score(new).is_ood.mean() < 0.1
    assert Detector().fit(known[order]).score(new).is_ood.mean() > 0.3
    assert Detector().fit(patients).score(new).is_ood.mean() < 0.1


def test_a_few_tight_kinds_are_not_taken_for_bursts():
    random = np.random.default_rng(0)
    kinds = random.normal(size=(3, 64))
    with pytest.warns(TauProbeWarning, match="just a few pictures.*no rate is promised"):
        detector = Detector().fit(frames(kinds, 50, 0.1, random))
    assert (detector.calibration.size, detector.calibration.rate_interval()) == (150, None)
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


@some_strays
def test_the_error_promise_counts_groups_and_not_their_images():
    known = clusters(50, seed=0)
    assert not Detector().fit(known).decide(max_error=0.05).score(known).abstain.all()
    patients = Detector().fit(replace(known, groups=np.arange(150) // 5))
    with pytest.warns(TauProbeWarning, match="Every image abstains: 30 independent"):
        patients.decide(max_error=0.05)


def test_copies_and_shared_groups_are_left_out_and_counted():
    known = replace(clusters(40, seed=0), groups=[f"p{row % 20}" for row in range(120)])
    with tolerating(some_strays):
        probe = Probe.fit_features(known)
    new = replace(clusters(20, seed=1), groups=[f"P{row}" for row in range(10, 70)])
    copies = replace(known[:9], groups=[])
    mixed = Embeddings.concatenate([copies, new])
    for role, use in (("test", partial(evaluate, probe)), ("calibration", probe.calibrate)):
        with pytest.warns(TauProbeWarning) as warned:
            use(mixed)
        said = [str(each.message).partition(",")[0] for each in warned]
        assert said == [
            f"9 of the {role} images were also fitted on",
            f"10 of the {role} images share a group with fitted ones",
        ]
    assert probe.info()["calibration_images"] == 50
    with pytest.raises(TauProbeError, match=r"share a group.*Use other images"):
        evaluate(probe, new[:10])


@uneven_flags
def test_a_rightful_kind_that_is_taken_for_strays_still_counts_against_alpha():
    def images(each, seed):  # 3.8% are of another kind.
        parts = [clusters(each, seed, classes=range(5)), clusters(each // 5, seed, classes=(9,))]
        features = Embeddings.concatenate(parts).features.numpy()
        return features + 1.5 * np.random.default_rng(seed + 5).normal(size=features.shape)

    with pytest.warns(TauProbeWarning, match="look like strays"):
        detector = Detector().fit(images(100, 0))
    assert len(detector.model.summary.strays) >= 15
    assert detector.score(images(1000, 1)).is_ood.mean() < 0.065


@some_strays
def test_classes_of_ten_among_large_ones_are_flagged_near_alpha():
    def images(each, seed, classes):
        """Each class varies along its own 12 axes, which ten images do not cover."""
        random, parts = np.random.default_rng(seed), []
        for own in map(np.random.default_rng, classes):
            centre, axes = own.normal(size=200), own.normal(size=(12, 200)) / 4
            parts.append(centre + random.normal(size=(each, 12)) @ axes)
        features = np.concatenate(parts) + random.normal(size=(each * len(classes), 200))
        return Embeddings(features, labels=np.repeat(classes, each))

    known = Embeddings.concatenate([images(100, 0, [0, 1, 2]), images(10, 1, [3, 4])])
    Probe.fit_features(known).save("probe")
    probe = Probe.load("probe")
    assert probe.score(images(300, 2, [3, 4])).is_ood.mean() < 0.1
    assert probe.score(images(100, 3, [7, 8])).is_ood.mean() > 0.9


@some_strays
@uneven_flags
def test_unlabelled_images_beside_labelled_ones_count_as_known():
    known = clusters(80, seed=0, classes=range(4))
    few = [
        label if row % 80 < 5 and label != "c3" else None for row, label in enumerate(known.labels)
    ]
    probe = Probe.fit_features(known, few)
    info = probe.info()
    assert info["images"] == 320
    assert info["calibration_images"] > 300
    assert info["class_counts"] == {"c0": 5, "c1": 5, "c2": 5}
    assert probe.detector.calibration.classifier.size == 15
    assert probe.score(clusters(100, seed=1, classes=range(4))).is_ood.mean() < 0.1
    assert probe.score(clusters(50, seed=2, classes=(7, 8))).is_ood.mean() > 0.9
    assert probe.score(test := clusters(20, seed=3)).label == test.labels


def test_what_was_not_examined_is_flagged(probe, feature_probe, data):
    whole = encoded(Image.open(files(data.test)[0]), "JPEG")
    features = clusters(1, seed=1).features
    features[1:, 0] = torch.nan
    for found in (probe.score([whole, whole[:-200], b""]), feature_probe.score_features(features)):
        assert found.is_ood.tolist() == [False, True, True]
        assert [row["is_ood"] for row in found.records()] == [False, True, True]


def test_the_seed_does_not_decide_the_clusters():
    known, new = (np.random.default_rng(seed).normal(size=(200, 32)) for seed in (0, 1))
    first, second = (Detector(seed=seed, keep_strays=True).fit(known).score(new) for seed in (0, 1))
    assert np.corrcoef(first.score, second.score)[0, 1] > 0.99


@some_strays
def test_a_label_is_not_lost_to_a_blank_row():
    known = clusters(20, seed=0)
    again = known[:10].labelled(["c0"] + [None] * 9)
    assert Probe.fit_features(known).update(again).info()["class_counts"]["c0"] == 20


@own_weights
def test_an_image_that_a_review_took_out_does_not_count_as_known(data, probe_folder):
    table = [{"path": path, "label": path.parent.name, "reviewed": ""} for path in files(data.test)]
    table[0] |= {"label": "", "reviewed": "leak"}
    table[1] |= {"label": ""}
    write_rows("labels.csv", table)
    with pytest.warns(TauProbeWarning, match="1 picked or reviewed images"):
        assert Probe.fit("labels.csv", backbone=probe_folder, scorer="knn").info()["images"] == 29


def test_too_many_suspects_are_cut_to_their_largest_cluster():
    from tau_probe.detect.outliers import _largest_cluster

    found, chain = torch.arange(100) < 6, torch.tensor([[0, 1], [2, 3], [3, 4], [4, 50], [50, 5]])
    assert _largest_cluster(found, chain).nonzero()[:, 0].tolist() == [2, 3, 4]
    assert not _largest_cluster(found, torch.cat([chain, torch.tensor([[1, 2]])])).any()


@some_strays
@class_of_one
def test_the_search_for_strays_keeps_a_rare_class_whose_group_it_holds_out():
    known = Embeddings.concatenate(
        [clusters(60, seed=0), clusters(1, seed=1, classes=range(3, 12))]
    )
    known.groups = [f"photo {row % 10}" for row in range(len(known))]
    assert len(Detector("fre").fit(known).classes) == 12
