"""A new camera: what `select`, `update`, `calibrate`, the sets and `eval` promise for it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import some_strays, tolerating, uneven_flags
from samples import clusters, rows

from tau_probe import Embeddings, Probe, TauProbeError, TauProbeWarning, evaluate, select
from tau_probe.detect.conformal.classifier import prediction_sets
from tau_probe.detect.conformal.p_values import p_values_within

pytestmark = [some_strays, uneven_flags]
CENTRES = 0.8 * np.random.default_rng(5).normal(size=(3, 24))


def camera(count, seed, noise=1.0):
    random = np.random.default_rng(seed)
    targets = random.permutation(np.arange(count) % 3)
    features = CENTRES[targets] + noise * random.normal(size=(count, 24))
    paths = [f"{seed}-{row}.png" for row in range(count)]
    return Embeddings(features, paths, [f"c{target}" for target in targets])


def webcam(count, seed):
    return camera(count, seed, noise=1.8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with tolerating(some_strays, uneven_flags):
        Probe.fit_features(camera(450, 0)).save(folder := tmp_path_factory.mktemp("old") / "probe")
    return folder


def labelled_round(probe, pool, budget, **options):
    picks = select(pool, budget, probe=probe, **options).picks
    return replace(pool[[pick.index for pick in picks]], picked=[pick.picked for pick in picks])


def coverage(scores, images):
    pairs = zip(images.labels, scores.prediction_set, strict=True)
    return np.mean([label in each for label, each in pairs])


@pytest.mark.parametrize("separate", [False, True])
def test_the_loop_ends_with_a_threshold_and_sets_that_hold_for_it(separate, saved):
    later, found = webcam(1000, 9), []
    assert Probe.load(saved).score(later).is_ood.mean() > 0.2
    for seed in (1, 2, 3):
        probe = Probe.load(saved)
        if separate:
            probe.calibrate(camera(200, 8))
        probe.update(labelled_round(probe, webcam(200, seed), 60)).save(f"probe-{seed}")
        scores = (probe := Probe.load(f"probe-{seed}")).score(later)
        assert probe.info()["calibration_sources"] == [29]
        assert np.array_equal(scores.is_ood, scores.score > probe.info()["threshold"])
        found.append([scores.is_ood.mean(), coverage(scores, later)])
    flagged, covered = np.mean(found, axis=0)
    assert flagged < 0.08
    assert covered > 0.87


def test_too_few_labels_promise_nothing_and_the_next_round_completes_them(saved):
    probe, pool = Probe.load(saved), webcam(200, 1)
    with pytest.warns(TauProbeWarning, match="there are 12, so no rate.*Label 7 more"):
        probe.update(labelled_round(probe, pool, 18))
    assert probe.info()["false_alarm_interval"] is None
    info = probe.update(labelled_round(probe, pool, 18)).info()
    assert info["calibration_sources"] == [24]
    assert info["false_alarm_interval"][1] < 0.15


def test_random_picks_that_were_junk_are_made_up_for(saved):
    probe, pool = Probe.load(saved), webcam(200, 1)
    first = labelled_round(probe, pool, 30)
    with pytest.warns(TauProbeWarning, match="there are 16, so no rate"):
        probe.update(first.labelled([*first.labels[:-4], *["_junk"] * 4]))
    assert probe.update(labelled_round(probe, pool, 30)).info()["calibration_sources"] == [29]


def test_the_commands_need_no_flag_and_say_what_picks_alone_cannot_show(saved, cli):
    pool = webcam(200, 1)
    np.savez("pool.npz", features=pool.features)

    def updated(options):
        Path("selected.csv").unlink(missing_ok=True)
        cli("select pool.npz --budget 30 --probe", saved, options)
        picks = rows("selected.csv")
        chosen = pool[[int(pick["index"]) for pick in picks]]
        picked = [pick["picked"] for pick in picks]
        np.savez("new.npz", features=chosen.features, labels=chosen.labels, picked=picked)
        return cli(f"update new.npz --out new{len(options)} --probe", saved).err

    assert re.search(r"about 5%.*20 set it for the hardest source", updated(""))
    assert re.search("holds for images like the earlier.*Label 19", updated("--random-share 0"))


def test_only_a_shifted_pool_costs_random_picks(saved, feature_probe):
    def drawn(probe, *parts):
        return labelled_round(probe, Embeddings.concatenate(parts), 30).picked.count("random")

    assert drawn(Probe.load(saved), camera(200, 1)) == 0
    assert drawn(Probe.load(saved), webcam(200, 1)) == 20
    unfamiliar = clusters(300, seed=2, classes=(7,))
    assert drawn(feature_probe, clusters(60, seed=1), unfamiliar) == 0  # It may be junk.
    assert drawn(feature_probe, unfamiliar) == 20
    assert drawn(None, unfamiliar) == 6


def test_a_new_class_does_not_raise_the_others_threshold(saved):
    new = Embeddings(np.random.default_rng(0).normal(2, 2, (10, 24)), labels=["new"] * 10)
    info = Probe.load(saved).update(new).info()
    assert info["calibration_sources"] == []
    assert info["flagged_by_class"]["new"][1] == 10


def test_a_small_source_has_no_say_above_all_its_scores():
    source, scores = torch.tensor([1.0, 2, 3]), torch.tensor([0.0, 2.5, 4])
    assert p_values_within(source, scores, fewest=3).tolist() == [1, 2 / 4, 1 / 4]
    assert p_values_within(source, scores, fewest=4).tolist() == [1, 2 / 4, 0]


def test_sets_hand_worked():
    probabilities = torch.tensor([[0.1, 0.6, 0.05, 0.25]] * 2 + [[0.02, 0.95, 0.01, 0.02]])
    found = prediction_sets(probabilities, torch.full([4], 0.99), torch.tensor([0, 1, 1]) > 0, 0.9)
    assert found.int().tolist() == [[0, 1, 0, 0], [1, 1, 0, 1], [0, 1, 0, 0]]


def test_a_set_is_never_empty_and_is_wider_when_flagged(saved):
    found = Probe.load(saved).score(images := webcam(1000, 9))
    sizes = found.in_set.sum(1)
    assert sizes.min() == 1
    assert sizes[found.is_ood].mean() > sizes[~found.is_ood].mean() + 0.1
    assert coverage(found, images) > 0.87


def test_an_estimate_of_accuracy_has_an_interval_or_is_not_given(saved, cli):
    probe, same = Probe.load(saved), camera(500, 3)
    truth = evaluate(probe, same)["classification"][0]["accuracy"]
    (row,) = evaluate(probe, same.labelled([None] * 500))["classification"]
    assert truth - 0.06 < row["estimated_accuracy_low"] <= truth <= row["estimated_accuracy_high"]
    np.savez("shifted.npz", features=webcam(500, 3).features)
    assert "needs labels" in cli("eval shifted.npz --probe", saved).out


def test_unlabelled_traffic_that_is_largely_flagged_does_not_calibrate(saved):
    probe, traffic = Probe.load(saved), webcam(200, 4)
    with pytest.raises(TauProbeError, match=r"flags \d+ of these 200 unlabelled.*tau-probe update"):
        probe.calibrate(traffic.labelled([None] * 200))
    assert probe.info() == Probe.load(saved).info()
    assert (
        probe.calibrate(camera(200, 4).labelled([None] * 200)).info()["calibration_images"] == 200
    )
    assert probe.calibrate(traffic).score(webcam(500, 5)).is_ood.mean() < 0.1


def test_a_strategys_picks_do_not_calibrate(saved):
    images = replace(camera(100, 4), picked=["margin"] * 40 + ["random"] * 60)
    with pytest.warns(TauProbeWarning, match="40 calibration images were chosen.*left out"):
        assert Probe.load(saved).calibrate(images).info()["calibration_images"] == 60
    with pytest.raises(TauProbeError, match="--strategy random"):
        Probe.load(saved).calibrate(images[:40])
