import numpy as np
import pytest
from expected import some_strays, tolerating, too_few_to_calibrate, uneven_flags
from samples import clusters, rows
from scipy.stats import betabinom, false_discovery_control

from tau_probe import DriftMonitor, Embeddings, Probe, TauProbeError, TauProbeWarning, score_pool
from tau_probe.detect.pool_tally import chance_of_as_many


def test_p_values_follow_the_conformal_formula():
    held, new = clusters(13, seed=1), clusters(20, seed=2, classes=(0, 5))
    probe = Probe.fit_features(clusters(20, seed=0), calibration=held, alpha=0.1)
    reference, found = probe.score_features(held).score, probe.score_features(new)
    expected = np.array([(1 + (reference >= score).sum()) / 40 for score in found.score])
    assert found.p_value == pytest.approx(expected)
    assert list(found.is_ood) == list(expected <= 0.1)
    assert probe.info()["calibration"] == "separate"


@uneven_flags
@pytest.mark.parametrize("scorer", ["auto", "fre", "knn"])
def test_out_of_fold_thresholds_flag_about_alpha(scorer):
    probe = Probe.fit_features(clusters(200, seed=0), scorer=scorer, alpha=0.1)
    assert 0.05 < probe.score_features(clusters(1000, seed=1)).is_ood.mean() < 0.14


@some_strays
@uneven_flags
def test_near_duplicates_do_not_lower_the_threshold():
    known = clusters(100, seed=0)
    twins = known.features + 0.01 * clusters(100, seed=5).features
    both = Embeddings.concatenate([known, Embeddings(twins, labels=known.labels)])
    with tolerating(some_strays, uneven_flags):
        probe = Probe.fit_features(both, scorer="knn")
    assert probe.info()["calibration_units"] == 300
    assert probe.score_features(clusters(500, seed=1)).is_ood.mean() < 0.1


def test_too_few_images_promise_nothing():
    with pytest.warns(TauProbeWarning, match="needs 19 calibration images"):
        probe = Probe.fit_features(clusters(4, seed=0))
    with pytest.warns(TauProbeWarning, match="no image can be flagged"):
        assert not probe.score_features(clusters(5, seed=1, classes=(7,))).is_ood.any()


@too_few_to_calibrate
def test_chosen_images_do_not_calibrate():
    known = clusters(20, seed=0)
    known.picked = ["random"] * 5 + ["auto"] * 55
    with pytest.warns(TauProbeWarning, match="Label 14 more"):
        assert Probe.fit_features(known).info()["calibration_images"] == 5


def test_fitted_images_cannot_calibrate():
    with pytest.raises(TauProbeError, match="also fitted on"):
        Probe.fit_features(clusters(20, seed=0), calibration=clusters(20, seed=0)[:30])


def test_fdr_is_benjamini_hochberg(feature_probe):
    pool = Embeddings.concatenate([clusters(60, seed=1), clusters(40, seed=2, classes=(6,))])
    summary = score_pool(feature_probe, pool, "new/scores.csv", fdr=0.2)
    table = rows("new/scores.csv")
    expected = false_discovery_control([float(row["p_value"]) for row in table]) <= 0.2
    assert [row["is_ood"] == "true" for row in table] == list(expected)
    assert summary.flagged == expected.sum() >= 40
    assert summary.fdr_floor == 8  # 220 / (0.2 * 151), rounded up
    assert summary.drifted


def conformal(calibration, scores):
    return (1 + len(calibration) - np.sort(calibration).searchsorted(scores)) / (
        len(calibration) + 1
    )


def test_the_monitor_keeps_its_rate_with_a_small_calibration_set():
    random = np.random.default_rng(0)
    streams = (conformal(random.normal(size=50), random.normal(size=2000)) for _ in range(200))
    assert np.mean([DriftMonitor(50, 0.05).update(stream) for stream in streams]) <= 0.05


def test_the_monitor_fires_after_a_late_drift_however_it_is_fed():
    random = np.random.default_rng(0)
    scores = random.normal(size=1300) + 5 * (np.arange(1300) >= 1000) * (random.random(1300) < 0.3)
    p_values = conformal(random.normal(size=500), scores)
    whole, single = DriftMonitor(500), DriftMonitor(500)
    whole.update(p_values)
    for value in p_values:
        single.update(value)
    assert 1000 < whole.alarm_at == single.alarm_at < 1200
    whole.reset()
    assert not whole.alarm


@pytest.mark.parametrize(
    "case", [(14, 30, 2, 40), (0, 5, 3, 99), (5, 5, 1, 19), (60, 900, 15, 300)]
)
def test_a_pools_drift_is_a_beta_binomial_tail(case):
    count, pool, rank, size = case
    expected = betabinom.sf(count - 1, pool, rank, size + 1 - rank)
    assert chance_of_as_many(*case) == pytest.approx(expected)


def test_a_pools_drift_is_yes_no_or_unknown():
    probe, strange = Probe.fit_features(clusters(14, seed=0)), clusters(14, seed=2, classes=(6,))
    pools = ([clusters(5, seed=1), strange], clusters(10, seed=1), strange[:1])
    assert [score_pool(probe, pool, "s.csv").drifted for pool in pools] == [True, False, None]
