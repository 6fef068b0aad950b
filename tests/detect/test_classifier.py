"""The classifier behind `label` and `confidence`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import clusters
from scipy.spatial.distance import cdist

from tau_probe import Detector, Embeddings, Probe, select
from tau_probe.active.accuracy import estimate_accuracy
from tau_probe.detect.batches import FittingSet
from tau_probe.detect.classifier import Classifier
from tau_probe.detect.model_fit import fit_model
from tau_probe.detect.scorers.ridge import Ridge


def images(count, seed, *, told_by):
    """Four classes that show in one output. The other is noise."""
    random, targets = np.random.default_rng(seed), np.arange(count) % 4
    outputs = {name: 1 + random.normal(size=(count, 64)) for name in ("features", "layers")}
    outputs[told_by][:, :4] += {"features": 3, "layers": 4.5}[told_by] * np.eye(4)[targets]
    return Embeddings(outputs.pop("features"), labels=targets, extras=outputs)


def accuracy(labels, test):
    return np.mean(np.array(labels) == test.labels)


def test_the_pooled_head_is_a_regularised_linear_discriminant():
    rows = np.r_[:5, 15:45]  # classes of unequal size
    known, query = clusters(15, 0, width=60)[rows], clusters(4, 1, (0, 1, 2, 3), width=60)
    h, y = known.features.double().numpy(), known.rows.class_numbers()
    means = np.array([h[y == label].mean(0) for label in range(3)])
    residuals = h - means[y]
    inverse = np.linalg.inv(residuals.T @ residuals + 0.6 * h.var(0).sum() * np.eye(60))
    distances = cdist(query.features, means, "mahalanobis", VI=inverse) ** 2
    between = cdist(means, means, "mahalanobis", VI=inverse) ** 2
    expected = 6 * (distances.mean(1, keepdims=True) - distances) / between.mean()
    found = Classifier().fit(FittingSet(known.outputs, y, 3))(query.features)
    assert found.numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("told_by", "share"), [("layers", 1), ("features", 0)])
def test_held_out_images_choose_between_the_features_and_the_layers(told_by, share):
    known, test = images(120, 0, told_by=told_by), images(400, 1, told_by=told_by)
    probe = Probe.fit_features(known, keep_strays=True)
    assert float(probe.detector.model.classifier.share) == pytest.approx(share, abs=0.25)
    scores = probe.score_features(test)
    assert accuracy(scores.label, test) > 0.8
    assert scores.confidence.mean() == pytest.approx(accuracy(scores.label, test), abs=0.05)
    probe.save("probe")
    assert Probe.load("probe").score_features(test).confidence == pytest.approx(scores.confidence)


def test_selection_and_the_accuracy_estimate_read_the_layers_too():
    known, pool = images(80, 0, told_by="layers"), images(200, 1, told_by="layers")
    probe = Probe.fit_features(known, keep_strays=True)
    picks = select(pool, 20, probe=probe, strategy="margin").picks
    assert [pick.predicted for pick in picks] == [
        probe.score_features(pool).label[pick.index] for pick in picks
    ]
    assert estimate_accuracy(known, pool, curve=False).value > 0.8
    assert estimate_accuracy(known, replace(pool, extras={}), curve=False).value < 0.5


def test_it_asks_for_no_output_that_the_scorers_do_not():
    known, test = images(80, 0, told_by="layers"), images(200, 1, told_by="layers")
    plain = Detector("knn", keep_strays=True).fit(known).score(test.features.numpy())
    assert accuracy(plain.label, test) < 0.5
    said = fit_model(known, "knn", with_layers=True).model.predict(test).label
    assert (said == test.rows.class_numbers()).float().mean() > 0.85


def test_one_fit_serves_it_and_auto(monkeypatch):
    known, fits = images(12, 0, told_by="layers")[[0, 1, 4, 5, 8, 9]], []
    monkeypatch.setattr(Ridge, "fit", lambda *given, usual=Ridge.fit: fits.append(usual(*given)))
    shared = fit_model(known).model.classifier
    assert len(fits) == 3 + 1  # the folds, and the whole
    alone = fit_model(known, "knn", with_layers=True).model.classifier
    assert torch.equal(shared.joined_weight, alone.joined_weight)


def test_layers_that_lie_far_out_are_trusted_less():
    known, test = images(120, 0, told_by="features"), images(20, 1, told_by="features")
    test.extras["layers"][10:] *= -1
    classifier = fit_model(known).model.classifier
    batch = classifier.batch(test.outputs)
    x, (pooled, found) = classifier.joined(batch), classifier.measure(batch).unbind(1)
    alone = x @ classifier.joined_weight.T + classifier.joined_bias
    trust = (found - pooled).norm(dim=1) / (alone - pooled).norm(dim=1)
    assert trust[:10].median() == pytest.approx(1)
    assert trust[10:] == pytest.approx((1.5 / x[10:].square().sum(1)) ** 2, abs=1e-4)
    assert trust[10:].max() < 0.5
