"""One contract for every scorer, then each formula against another implementation."""

import numpy as np
import pytest
import torch
from expected import class_of_one, too_few_to_calibrate, uneven_flags, unreliable_tau
from samples import clusters, with_views
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from sklearn.covariance import empirical_covariance, shrunk_covariance
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from tau_probe import Probe, TauProbeError, TauProbeWarning
from tau_probe.core import metrics
from tau_probe.detect.scorers import SCORERS

POOLED = [name for name, kind in SCORERS.items() if not kind.locates]


@pytest.mark.parametrize("name", POOLED)
def test_contract(name):
    probe = Probe.fit_features(with_views(clusters(15, seed=0)), scorer=name)
    known, novel = clusters(30, seed=1), clusters(30, seed=2, classes=(3, 4, 5))
    scores = probe.score_features(known).score
    assert scores.shape == (90,)
    assert np.isfinite(scores).all()
    if name != "tau-linear":  # Its loss does not fix its direction.
        assert metrics.auroc(scores, probe.score_features(novel).score) > 0.9
    assert probe.score_features(known[:1]).score == pytest.approx(scores[:1], abs=1e-3)
    probe.save("probe")
    assert np.array_equal(Probe.load("probe").score_features(known).score, scores)


AWKWARD = {
    "no labels": lambda: clusters(10, 0).labelled([None] * 30),
    "one class": lambda: clusters(20, 0, classes=(0,)),
    "one image in a class": lambda: clusters(10, 0)[:21],
    "one image a class": lambda: clusters(1, 0),
    "one image": lambda: clusters(1, 0)[:1],
    "fewer images than dimensions": lambda: clusters(4, 0, width=200),
}


@class_of_one
@too_few_to_calibrate
@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("name", POOLED)
def test_scarce_data_fits_or_says_what_it_needs(name, case):
    fitted = AWKWARD[case]()
    try:
        probe, refusal = Probe.fit_features(fitted, scorer=name), ""
    except TauProbeError as error:
        probe, refusal = None, str(error)
    if probe is None:
        assert name != "auto"
        assert refusal.startswith(f"{name} needs")
    else:
        assert np.isfinite(
            probe.score_features(clusters(3, 1, width=fitted.features.shape[1])).score
        ).all()


@pytest.fixture(scope="module", params=[24, 100], ids=["narrow", "wide"])
def case(request):
    known = clusters(15, seed=0, width=request.param)
    queries = clusters(4, seed=1, classes=(0, 1, 2, 3), width=request.param)
    probe = Probe.fit_features(known, scorer=[name for name in POOLED if name != "tau-linear"])
    h, q = known.features.double().numpy(), queries.features.double().numpy()
    return probe, probe.score_features(queries), h, np.array(known.labels), q


def test_featuresim(case):
    _, found, h, y, q = case
    expected = [
        -(normalize(h[y == label]) @ row).max() for row, label in zip(q, found.label, strict=True)
    ]
    assert found.scores["featuresim"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "prepare"), [("fre", np.asarray), ("fre-z", normalize)])
def test_fre(case, name, prepare):
    _, found, h, y, q = case
    for row, label, score in zip(prepare(q), found.label, found.scores[name], strict=True):
        pca = PCA(0.995).fit(prepare(h[y == label]))
        residual = row - pca.inverse_transform(pca.transform([row]))
        assert score == pytest.approx(np.linalg.norm(residual), rel=1e-3)


def test_knn(case):
    _, found, h, _, q = case
    expected = np.sort(cdist(normalize(q), normalize(h)))[:, :10].mean(1)
    assert found.scores["knn"] == pytest.approx(expected, rel=1e-4)


def means_and_precision(h, y, shrinkage):
    z = normalize(h)
    means = {label: z[y == label].mean(0) for label in set(y)}
    within = empirical_covariance(z - np.array([means[label] for label in y]))
    return np.array(list(means.values())), np.linalg.inv(shrunk_covariance(within, shrinkage))


def test_mahalanobis(case):
    _, found, h, y, q = case
    means, precision = means_and_precision(h, y, h.shape[1] / sum(h.shape))
    expected = cdist(normalize(q), means, "mahalanobis", VI=precision).min(1)
    assert found.scores["mahalanobis"] == pytest.approx(expected, rel=2e-3)


def test_whitened_cosine(case):
    _, found, h, y, q = case
    means, precision = means_and_precision(h, y, 0.3)
    whiten, centre = np.linalg.cholesky(precision), normalize(h).mean(0)
    cosines = 1 - cdist((normalize(q) - centre) @ whiten, (means - centre) @ whiten, "cosine")
    assert found.scores["whitened-cosine"] == pytest.approx(-cosines.max(1), abs=1e-3)


def test_the_scores_from_logits(case):
    probe, found, _, _, q = case
    weight, bias = head(probe)
    logits = q @ weight.T + bias
    assert found.label == [probe.classes[index] for index in logits.argmax(1)]
    assert found.scores["energy"] == pytest.approx(-logsumexp(logits, 1), abs=0.02)
    assert found.scores["msp"] == pytest.approx(-np.log(softmax(logits, 1).max(1)), abs=0.01)
    assert found.scores["entropy"] == pytest.approx(entropy(softmax(logits, 1), axis=1), abs=0.01)
    heat = float(probe.detector.model.classifier.temperature)
    assert found.confidence == pytest.approx(softmax(logits / heat, 1).max(1), abs=0.02)


def head(probe):
    classifier = probe.detector.model.classifier
    return classifier.weight.double().numpy(), classifier.bias.double().numpy()


def test_vim(case):
    probe, found, h, _, q = case
    weight, bias = head(probe)
    origin = -np.linalg.lstsq(weight, bias, rcond=1e-4)[0]
    minor = np.linalg.svd(h - origin)[2][min(h.shape) // 4 :].T
    known, query = (np.linalg.norm((each - origin) @ minor, axis=1) for each in (h, q))
    virtual = query * (h @ weight.T + bias).max(1).mean() / known.mean()
    expected = virtual - logsumexp(q @ weight.T + bias, 1)
    assert found.scores["vim"] == pytest.approx(expected, abs=2e-3)


def test_nnguide(case):
    probe, found, h, _, q = case
    weight, bias = head(probe)
    known, query = (logsumexp(each @ weight.T + bias, 1) for each in (h, q))
    guidance = np.sort((1 - cdist(q, h, "cosine")) * known)[:, -10:].mean(1)
    assert found.scores["nnguide"] == pytest.approx(-guidance * query, abs=1e-3)


def test_fdbd(case):
    probe, found, h, _, q = case
    weight, bias = head(probe)
    for row, score in zip(q, found.scores["fdbd"], strict=True):
        *others, own = np.argsort(weight @ row + bias)
        planes = [(weight[own] - weight[c], bias[own] - bias[c]) for c in others]
        mean = np.mean(
            [(normal @ row + shift) / np.linalg.norm(normal) for normal, shift in planes]
        )
        assert score == pytest.approx(-mean / np.linalg.norm(row - h.mean(0)), rel=1e-3)


@too_few_to_calibrate
def test_fre_keeps_no_more_axes_than_max_rank():
    known = clusters(15, seed=0, classes=(0,))
    pca, h = PCA(2).fit(known.features.numpy()), known.features.numpy()
    expected = np.linalg.norm(h - pca.inverse_transform(pca.transform(h)), axis=1)
    found = Probe.fit_features(known, scorer="fre:max_rank=2").score_features(known)
    assert found.score == pytest.approx(expected, rel=1e-3)


def test_tau_gives_the_temperature_of_its_loss(case):
    found = case[1]
    inverse = torch.tensor(-found.scores["tau"]).double().sigmoid()
    assert found.temperature == pytest.approx(1 / inverse.numpy(), rel=1e-3)


@unreliable_tau
@uneven_flags
def test_tau_linear_learns_that_unstable_images_are_hot():
    known = clusters(30, seed=0)
    unstable = torch.arange(90) % 2 == 0
    known.features[:, 0] = 4.0 * unstable - 2
    noise = 6 * torch.randn(90, 2, 24, generator=torch.Generator().manual_seed(0))
    noise[..., 0] = 0
    known.extras["view_features"] = known.features[:, None] + noise * unstable[:, None, None]
    score = Probe.fit_features(known, scorer="tau-linear").score_features(known).score
    assert metrics.auroc(score[~unstable], score[unstable]) > 0.9


def test_a_head_that_cannot_tell_scrambled_images_says_so(monkeypatch):
    monkeypatch.setattr("tau_probe.detect.scorers.tau_linear._STEPS", 20)
    known = with_views(clusters(30, seed=0))
    known.extras["scrambled_features"] = known.features.clone()
    with pytest.warns(TauProbeWarning, match="tau-linear is unreliable"):
        Probe.fit_features(known, scorer="tau-linear")
