"""Diagnoses of made-up features: each class is a blob, and a camera adds one vector to them all."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from expected import some_strays, tolerating, too_few_to_calibrate, uneven_flags
from samples import clusters, rows

from tau_probe import Embeddings, Probe, TauProbeError, diagnose
from tau_probe.detect.batches import Batch
from tau_probe.detect.fitted_images import FittedImages
from tau_probe.diagnosis.folds import fit_folds
from tau_probe.diagnosis.known_images import KnownImages
from tau_probe.diagnosis.shift import Displacement
from tau_probe.jobs import diagnose_pool

pytestmark = [some_strays, uneven_flags]
WIDTH, KNOWN, NEW = 64, (0, 1, 2, 3), (6, 7)
CAMERA = 2 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def blobs(each, seed, classes=KNOWN, shift=0):
    images = clusters(each, seed, classes, WIDTH)
    return replace(images, features=images.features + shift)


def verdicts(probe, *parts):
    """The diagnosis, and for each part the share of each verdict."""
    found, shares, start = diagnose(probe, Embeddings.concatenate(parts)), [], 0
    for part in parts:
        own, start = found.verdict[start : start + len(part)], start + len(part)
        shares.append({name: own.count(name) / len(own) for name in ("known", "shifted", "new")})
    return found, *shares


@pytest.fixture(scope="module")
def probe():
    with tolerating(some_strays, uneven_flags):
        return Probe.fit_features(blobs(40, seed=0))


@pytest.mark.parametrize("sample", [1500, 100])
@pytest.mark.parametrize("classes", [KNOWN, (2,)])
def test_known_images_get_valid_p_values(probe, monkeypatch, sample, classes):
    monkeypatch.setattr(diagnose_pool, "_SAMPLE", sample)
    found = diagnose(probe, blobs(400 // len(classes), 1, classes))
    assert (found.p_value <= 0.05).mean() < 0.08
    assert 0.2 < (found.p_value <= 0.5).mean() < 0.65
    assert (found.shifted, found.rates_hold, found.needs_labels) == (False, True, False)
    assert all(group.doubtful for group in found.groups)


@pytest.mark.parametrize("sample", [1500, 150])
def test_the_pool_shows_a_class_that_no_single_image_does(probe, monkeypatch, sample):
    monkeypatch.setattr(diagnose_pool, "_SAMPLE", sample)
    near = blobs(150, 2, (0,), shift=0.2 * CAMERA)
    _, known, new = verdicts(probe, blobs(40, 1), near)
    assert probe.score_features(near).is_ood.mean() < 0.5
    assert new["new"] > 0.75
    assert known["known"] > 0.9


def test_two_cameras_and_new_classes_from_both(probe):
    parts = blobs(20, 1), blobs(20, 2, shift=CAMERA), blobs(15, 3, NEW), blobs(15, 4, NEW, CAMERA)
    found, old, shifted, new, both = verdicts(probe, *parts)
    assert min(old["known"], shifted["shifted"], new["new"], both["new"]) > 0.9
    assert found.novelty[:160].max() < found.novelty[160:].min()
    assert found.label[:160] == parts[0].labels + parts[1].labels
    assert not {*found.group[160:175], *found.group[190:205]} & {*found.group[175:190], None}
    assert sorted(g.label for g in found.groups if g.verdict == "shifted") == probe.classes
    assert (found.shifted, found.causes, found.rates_hold) == (True, None, False)
    assert found.false_alarms == pytest.approx(0.5, abs=0.06)
    assert found.accuracy[1] < 1 == found.accuracy[2]


@pytest.mark.parametrize("shift", [0, CAMERA])
def test_a_wholly_new_pool_is_not_shifted(probe, shift):
    found, shares = verdicts(probe, blobs(25, 1, (5, 6, 7, 8), shift))
    assert (shares["new"], found.shifted, found.accuracy) == (1, False, None)
    assert [group.size for group in found.groups] == [25] * 4


def test_a_shift_shows_beside_far_junk(probe):
    junk = blobs(80, 2, (9,), -2 * CAMERA.flip(0))
    _, shifted, new = verdicts(probe, blobs(20, 1, shift=CAMERA), junk)
    assert min(shifted["shifted"], new["new"]) > 0.9


def test_classes_that_each_resemble_a_known_one_are_no_shift(probe):
    moves = 2 * torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(1))
    found, shares = verdicts(probe, blobs(20, 1, (0, 1), shift=moves.repeat_interleave(20, 0)))
    assert (shares["new"], found.shifted) == (1, False)


def test_copies_and_frames_do_not_make_each_other_novel(probe):
    scenes, random = blobs(5, 1), np.random.default_rng(0)
    frames = scenes.features.repeat_interleave(15, 0) + torch.tensor(
        random.normal(0, 0.05, (300, WIDTH))
    )
    found, shares, copies = verdicts(probe, Embeddings(frames), blobs(1, 2, (0,))[[0] * 100])
    assert shares["known"] > 0.85
    assert copies["known"] == 1
    assert not found.needs_labels


def test_fitted_images_are_known_and_unreadable_ones_are_not(probe):
    pool = Embeddings.concatenate([blobs(40, seed=0), blobs(1, 1, NEW)])
    pool.features[-1] = torch.nan
    found = diagnose(probe, pool, "d.csv")
    assert found.verdict == ["known"] * 160 + ["new", None]
    assert (found.fitted, found.accuracy) == (160, None)
    last = rows("d.csv")[-1]
    assert (last["verdict"], last["p_value"], bool(last["error"])) == ("", "", True)
    assert diagnose(probe, pool[:160]).counts()["known"] == 160
    assert found.to_pandas().shape == (162, 8)
    for nothing in (pool[:0], pool[-1:]):
        with pytest.raises(TauProbeError, match="no readable images"):
            diagnose(probe, nothing)


@pytest.mark.parametrize("label", [None, "good"])
def test_with_no_classes_it_still_finds_the_groups(label):
    probe = Probe.fit_features(blobs(15, seed=0).labelled([label] * 60))
    found, known, _ = verdicts(probe, blobs(15, 1), blobs(20, 2, NEW))
    assert known["known"] > 0.85
    assert [(group.size, group.label) for group in found.groups[:2]] == [(20, label)] * 2
    assert found.accuracy is None
    # One vector added to every image could as well be a defect that they share.
    assert diagnose(probe, blobs(15, 1, shift=CAMERA)).shifted is None


def test_only_whole_groups_of_random_images_are_held_out():
    images = blobs(24, seed=0)
    images.groups = [f"patient {row // 3}" for row in range(96)]
    images.picked = ["margin" if row % 4 == 0 else "random" for row in range(96)]
    known = KnownImages.of(Probe.fit_features(images, scorer="knn").detector)
    assert [known.images.picked[row] for row in known.held] == ["random"] * 72
    for fitted, held in known.splits:
        assert not set(known.images[fitted].groups) & set(known.images[held].groups)


@too_few_to_calibrate
def test_images_that_trained_the_backbone_are_never_held_out():
    probe = Probe.fit_features(blobs(10, seed=0), scorer="knn", trained_on=True)
    with pytest.raises(TauProbeError, match="tau-probe calibrate DATA"):
        diagnose(probe, blobs(5, 1))
    separate = blobs(10, 2).labelled([None] * 40)
    known = KnownImages.of(probe.detector.calibrate(separate))
    assert sorted(known.images[known.held].paths) == sorted(separate.paths)
    assert verdicts(probe, blobs(10, 3, NEW))[1]["new"] == 1


def test_a_camera_and_junk_that_were_added_are_recognised():
    probe = Probe.fit_features(blobs(30, seed=0))
    junk = blobs(10, 3, (9,)).labelled(["_junk"] * 10)
    probe.detector.update(Embeddings.concatenate([blobs(8, 1, shift=CAMERA), junk]))
    found, camera, again = verdicts(probe, blobs(40, 2, shift=CAMERA), junk)
    assert camera["known"] > 0.85
    assert (again["new"], found.label[-10:]) == (1, ["_junk"] * 10)


def test_a_probe_that_keeps_no_features_judges_each_image_alone():
    probe, pool = Probe.fit_features(blobs(10, seed=0), scorer="knn"), blobs(20, 1, (0, *NEW))
    probe.detector.model.fitted_images = FittedImages()
    found = diagnose(probe, pool, report="r.html")
    assert found.p_value == pytest.approx(probe.score_features(pool).p_value)
    assert ([group.size for group in found.groups[:2]], found.shifted) == ([20, 20], None)
    assert "judged alone" in found.lines()[-1]


def test_a_class_needs_more_images_than_false_alarms_give_to_show_a_shift(probe):
    known, few = KnownImages.of(probe.detector), Batch(blobs(4, 1, (0, 1)).outputs)
    fold = fit_folds(known, probe.detector.model)[0]
    assert Displacement(known, fold, few, by_chance=0).match().typical.keys() == {0, 1}
    assert Displacement(known, fold, few, by_chance=16).match() is None


def test_a_tiny_pool_gets_the_probes_own_p_values(probe):
    pool = blobs(1, 1, (0, 7))
    found = diagnose(probe, pool)
    assert found.p_value == pytest.approx(probe.score_features(pool).p_value)
    assert found.verdict == ["known", "new"]
