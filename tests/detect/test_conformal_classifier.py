"""The user's own classifier, prediction sets, abstention, and changing a fitted detector."""

import numpy as np
import pytest
import torch
from expected import some_strays, tolerating, too_few_to_calibrate, uneven_flags
from samples import clusters
from scipy.stats import binomtest

from tau_probe import Detector, Embeddings, Probe, TauProbeError, TauProbeWarning, evaluate
from tau_probe.core import metrics
from tau_probe.detect.conformal.classifier import ConformalClassifier

ORDER = ["c2", "c0", "c3", "c1"]
CENTRES = 0.45 * np.random.default_rng(5).normal(size=(4, 24))


def overlapping(each, seed, names=ORDER):
    """The model's logits are three times the true ones, so it is far too confident."""
    targets = np.repeat([ORDER.index(name) for name in names], each)
    features = CENTRES[targets] + np.random.default_rng(seed).normal(size=(len(targets), 24))
    logits = 3 * (features @ CENTRES.T - (CENTRES**2).sum(1) / 2)
    return Embeddings(features, labels=[ORDER[k] for k in targets], extras={"logits": logits})


@pytest.fixture(scope="module")
def guarded():
    with tolerating(some_strays):
        return Probe.fit_features(
            overlapping(40, 0), classifier="model", calibration=overlapping(250, 1)
        )


@too_few_to_calibrate
def test_the_models_own_answers_are_kept_and_scaled(guarded):
    test = overlapping(500, 2)
    guarded.save("probe")
    found, logits = Probe.load("probe").score_features(test), test.extras["logits"]
    assert guarded.classes == ORDER
    assert found.label == [ORDER[k] for k in logits.argmax(1)]
    assert found.probabilities == pytest.approx((logits / 3).softmax(1).numpy(), abs=0.05)
    energy = Detector("energy", classifier="model").fit(overlapping(10, 0)).score(test).score
    assert energy == pytest.approx(-logits.logsumexp(1).numpy(), abs=1e-4)


@too_few_to_calibrate
def test_a_model_may_have_classes_that_the_images_lack():
    known, test = overlapping(30, 0, ["c0", "c1"]), overlapping(20, 1)
    detector = Detector("fre", classifier="model", classes=ORDER).fit(known)
    assert detector.score(test).label == [ORDER[k] for k in test.extras["logits"].argmax(1)]
    assert Detector(classifier="model").fit(known).classes == ["output 0", "c0", "output 2", "c1"]
    unlabelled = known.labelled([None] * 60)
    assert Detector(classifier="model").fit(unlabelled).classes == ["0", "1", "2", "3"]


@too_few_to_calibrate
def test_a_wrong_class_order_is_noticed():
    with pytest.warns(TauProbeWarning, match="class order may be wrong"):
        Detector(classifier="model", classes=sorted(ORDER)).fit(overlapping(20, 0))
    with pytest.raises(TauProbeError, match="4 outputs"):
        Detector(classifier="model", classes=ORDER[:3]).fit(overlapping(20, 0))
    with pytest.raises(TauProbeError, match="needs the model's logits"):
        Detector(classifier="model").fit(clusters(5, seed=0))


def test_a_models_own_training_images_give_no_flags_sets_or_error_promise():
    known, test = overlapping(20, 0), overlapping(20, 1)
    with pytest.warns(TauProbeWarning, match="may have trained.*`tau-probe calibrate DATA`"):
        probe = Probe.fit_features(known, classifier="model")
    found = probe.detector.score(test)
    assert found.label == [ORDER[k] for k in test.extras["logits"].argmax(1)]
    assert {row["is_ood"] for row in found.records()} == {None}
    assert found.in_set.all()
    for rule in ("coverage", "max_error"):
        with pytest.raises(TauProbeError, match="tau-probe calibrate"):
            probe.detector.decide(**{rule: 0.1})
    assert probe.calibrate(test).info()["calibration"] == "separate"
    unseen = Probe.fit_features(known, classifier="model", trained_on=False)
    assert unseen.info()["calibration"] == "out-of-fold"


def test_sets_follow_the_conformal_formula(guarded):
    held, test = overlapping(250, 1), overlapping(500, 2)
    targets = np.repeat(range(4), 250)
    floor = np.sort(guarded.score_features(held).probabilities[range(1000), targets])[99]
    found = guarded.score_features(test)
    expected = []
    for each, flagged in zip(found.probabilities, found.is_ood, strict=True):
        ranked = np.argsort(-each)
        size = max((each >= floor).sum(), 1 + flagged * (each[ranked].cumsum() < 0.9).sum())
        expected.append([ORDER[k] for k in ranked[:size]])
    assert found.prediction_set == expected
    (row,) = evaluate(guarded, test)["classification"]
    assert row["coverage"] == np.mean([a in b for a, b in zip(test.labels, expected, strict=True)])
    assert 0.87 < row["coverage"] < 0.93
    assert row["risk_coverage"][-1] == pytest.approx([1, 1 - row["accuracy"]])
    (blind,) = evaluate(guarded, test.labelled([None] * 2000))["classification"]
    assert blind["estimated_accuracy"] == pytest.approx(row["accuracy"], abs=0.04)


def test_sets_by_class_hand_worked():
    answers = ConformalClassifier()
    answers.of_truth = torch.tensor([0.2, 0.9, 0.8, 0.5, 0.6, 0.7, 0.1])
    answers.targets = torch.tensor([0, 0, 0, 1, 1, 1, 2])
    # Three images give rank floor(4 * 0.25) = 1. One gives rank 0, so its class is always in.
    assert answers.set_floors(0.75, 3, per_class=True).tolist() == pytest.approx([0.2, 0.5, 0])
    assert answers.set_floors(0.75, 3, per_class=False).tolist() == pytest.approx([0.2] * 3)


def test_abstaining_holds_the_error(guarded):
    guarded.save("probe")
    probe, test = Probe.load("probe", max_error=0.04), overlapping(1000, 2)
    found = probe.score_features(test)
    wrong = np.array(found.label) != test.labels
    assert wrong[~found.abstain].mean() <= 0.04 < wrong.mean()
    assert (~found.abstain).mean() > 0.3
    assert found.abstain[found.is_ood].all()
    held = probe.score_features(calibration := overlapping(250, 1))
    errors = (np.array(held.label) != calibration.labels)[~held.abstain]
    assert 0.038 < binomtest(errors.sum(), len(errors)).proportion_ci(0.95).high <= 0.04
    with pytest.warns(TauProbeWarning, match="Every image abstains"):
        assert Probe.load("probe", max_error=0.001).score_features(test).abstain.all()


def test_an_update_is_a_fresh_fit_without_the_old_images():
    old, new, test = (
        clusters(20, seed=0),
        clusters(20, 1, classes=(3,)),
        clusters(9, 2, classes=(3, 5)),
    )
    Probe.fit_features(old).save("probe")
    updated = Probe.load("probe").update(new)
    fresh = Probe.fit_features(Embeddings.concatenate([old, new]))
    assert updated.score_features(test).score == pytest.approx(fresh.score_features(test).score)
    with pytest.raises(TauProbeError, match="no labels"):
        updated.update(test.labelled([None] * 18))
    assert updated.update(new[:3].labelled(["c0"] * 3)).info()["class_counts"]["c3"] == 17


@some_strays
@uneven_flags
def test_junk_teaches_what_to_reject():
    def tinted(each, seed):
        found = clusters(each, seed)
        found.features[:, :4] += 2
        return found.labelled(["_junk"] * len(found))

    probe, known, junk = Probe.fit_features(clusters(100, seed=0)), clusters(300, 1), tinted(100, 2)
    before = 1 - probe.score_features(junk).is_ood.mean()
    probe.update(tinted(7, 3)).save("probe")
    taught = Probe.load("probe")
    assert 1 - taught.score_features(junk).is_ood.mean() < before / 2
    assert taught.score_features(known).is_ood.mean() < 0.08
    other = taught.score_features(clusters(30, seed=4, classes=(7, 8))).score
    assert metrics.auroc(taught.score_features(known).score, other) > 0.99
