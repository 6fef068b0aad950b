"""`auto`: its component scores against other implementations, and how it adapts."""

import numpy as np
import pytest
import torch
from expected import some_strays, too_few_to_calibrate, uneven_flags
from samples import clusters
from scipy.spatial.distance import cdist
from sklearn import linear_model
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from tau_probe import Detector, Embeddings
from tau_probe.core.metrics import auroc
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.scorers import discriminant, ridge


def fitted_ridge(h, y):
    made = ridge.Ridge(None, labelled=True)
    made.fit(FittingSet({"features": torch.tensor(h).float()}, torch.tensor(y), y.max() + 1))
    return lambda q: made.measure(Batch({"features": torch.tensor(q).float()})).numpy()


def weights(detector):
    auto = detector.scorers["auto"]
    return dict(zip(auto.signs, auto.weights.tolist(), strict=True))


def test_the_component_scores_are_those_of_a_ridge_regression():
    h = clusters(15, 0, width=100).features.double().numpy()
    q = clusters(4, 1, classes=(0, 1, 2, 3), width=100).features.double().numpy()
    y, z = np.repeat([0, 1, 2], 15), normalize(h)
    x, query = ((each - z.mean(0)) / np.sqrt(z.var(0).sum()) for each in (z, normalize(q)))
    predictions = linear_model.Ridge(0.1).fit(x, np.eye(3)[y]).predict(query)
    means = np.array([x[y == label].mean(0) for label in range(3)])
    total, within = (np.linalg.inv(v.T @ v + 0.1 * np.eye(100)) for v in (x, x - means[y]))
    whiten = np.linalg.cholesky(within)
    expected = np.c_[
        np.log(0.1 * np.diag(query @ total @ query.T)),
        -predictions.max(1),
        cdist(predictions, np.eye(3)).min(1),
        cdist(query @ whiten, means @ whiten, "cosine").min(1) - 1,
    ]
    assert fitted_ridge(h, y)(q) == pytest.approx(expected, abs=2e-3)


def test_more_classes_than_columns_give_the_same_regression():
    y, random = np.repeat(np.arange(12), 4), np.random.default_rng(0)
    h, q = (
        random.normal(size=(12, 5))[y] + random.normal(0, 0.3, (48, 5)),
        random.normal(size=(9, 5)),
    )
    z = normalize(h)
    x, query = ((each - z.mean(0)) / np.sqrt(z.var(0).sum()) for each in (z, normalize(q)))
    # The scatter of 48 images is kept as 5 rows, and the penalty grows to match.
    predictions = linear_model.Ridge(0.1 * 48 / 5).fit(x, np.eye(12)[y]).predict(query)
    assert fitted_ridge(h, y)(q)[:, 1] == pytest.approx(-predictions.max(1), abs=1e-4)


@some_strays
@uneven_flags
def test_many_images_are_sketched_to_a_bounded_rank(monkeypatch):
    monkeypatch.setattr(discriminant, "_MAX_RANK", 16)
    random = np.random.default_rng(0)
    nuisance, y = 10 * random.normal(size=(6, 60)), np.repeat([0, 1, 2], 100)
    h, known, new = (
        each.features.numpy() + random.normal(size=(300, 6)) @ nuisance
        for each in (clusters(100, s, c, 60) for s, c in enumerate([(0, 1, 2)] * 2 + [(3, 4, 5)]))
    )
    measure = fitted_ridge(h, y)
    assert auroc(measure(known)[:, 3], measure(new)[:, 3]) > 0.99
    assert Detector().fit(h, y).scorers["auto"].ridge.reduction.shape == (16, 60)


def test_auto_is_the_sum_of_its_standardised_components():
    known, queries = clusters(30, 0), clusters(4, 1, classes=(0, 1, 2, 3))
    detector = Detector("auto,energy").fit(known)
    h, q, found = known.features.numpy(), queries.features.numpy(), detector.score(queries)
    pca, z = PCA(6).fit(normalize(h)), normalize(q)
    components = np.c_[
        fitted_ridge(h, np.repeat([0, 1, 2], 30))(q),
        cdist(z, normalize(h)).min(1),
        np.linalg.norm(z - pca.inverse_transform(pca.transform(z)), axis=1),
        found.scores["energy"],
    ]
    auto = detector.scorers["auto"]
    components = ((components - auto.offsets.numpy()) / auto.spreads.numpy()).clip(-2)
    assert found.score == pytest.approx(
        components @ [1.2, 0.3, 1, 1, 0.3, 0.3, 1.2], rel=5e-3, abs=0.02
    )


def test_a_faint_inner_layer_gives_away_what_the_features_cannot():
    def images(seed, shift):
        random = np.random.default_rng(seed)
        loud, faint = random.normal(size=(90, 64)), 1 + 0.01 * random.normal(size=(90, 64))
        faint[:, :32] += shift
        made = clusters(30, seed)
        made.extras["layers"] = torch.tensor(np.c_[normalize(loud), normalize(faint)]).float()
        return made

    detector = Detector().fit(images(0, 0))
    assert auroc(detector.score(images(1, 0)).score, detector.score(images(2, 0.3)).score) > 0.9


@some_strays
def test_leaving_classes_out_finds_the_component_that_suits_the_data():
    random, y = np.random.default_rng(0), np.repeat(np.arange(5), 40)
    # Loose classes are a few objects each, seen several times. Tight ones differ in a few columns.
    loose = random.normal(size=(25, 12))[np.repeat(np.arange(5), 40) * 5 + np.arange(200) % 5]
    loose += 0.1 * random.normal(size=loose.shape)
    tight = np.c_[np.eye(5)[y] + 0.1 * random.normal(size=(200, 5)), random.normal(size=(200, 30))]
    by_loose, by_tight = (Detector().fit(each, y) for each in (loose, tight))
    assert weights(by_loose)["nearest"] > 2 * weights(by_tight)["nearest"]
    assert weights(by_tight)["cosine"] > 1.1 * weights(by_loose)["cosine"]
    assert "leave-one-class-out" in by_loose.scorers["auto"].summary()


def test_without_labels_clusters_stand_in_for_classes():
    known = clusters(20, 0, classes=(0, 1, 2)).features
    auto = Detector().fit(known).scorers["auto"]
    cosine = auto.signs.index("cosine")
    near, new = (
        auto.measure(Batch(clusters(20, 1, each).outputs))[:, cosine] for each in ((0, 1), (3, 4))
    )
    assert "in 3 clusters" in auto.summary()
    assert auroc(near.numpy(), new.numpy()) > 0.99


@pytest.mark.parametrize("count", [1, 2, 5, 45])
@too_few_to_calibrate
def test_images_that_are_all_alike_still_rank_a_stranger_last(count):
    same = torch.ones(count, 8)
    known = Embeddings(same, hashes=[f"{n:064x}" for n in range(count)], extras={"layers": same})
    queries = torch.tensor([[1.0] * 8, [1.0] * 4 + [-1.0] * 4])
    score = Detector().fit(known).score(Embeddings(queries, extras={"layers": queries})).score
    assert score[0] < score[1] < np.inf
