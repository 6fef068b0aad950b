"""Consecutive frames are held out whole, in every command, and too few of them promise nothing."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import near_duplicates, poor_head, some_strays, tolerate, too_few_to_calibrate
from PIL import Image
from samples import TINY, clusters
from scipy.stats import beta

from tau_probe import (
    Detector,
    Embeddings,
    Probe,
    TauProbeError,
    TauProbeWarning,
    evaluate,
    run_scal,
    train,
)
from tau_probe.detect.clips import find_clips
from tau_probe.detect.pool_tally import PoolTally

WIDTH = 96


def clip(frames, seed, width=WIDTH):
    """One camera, a look of the day, and a slow walk. No two frames are near-duplicates."""
    random, walk = np.random.default_rng(seed), np.empty((frames, width))
    walk[0] = random.normal(size=width)
    for frame in range(1, frames):
        walk[frame] = 0.85 * walk[frame - 1] + 0.53 * random.normal(size=width)
    return 3 + 0.5 * random.normal(size=width) + walk


def video(*seeds, frames=40):
    """Numbered from 0 with no padding, and listed as text sorts them."""
    features = np.concatenate([clip(frames, seed) for seed in seeds])
    paths = [f"{seeds[0]}/{number}.png" for number in range(len(features))]
    return Embeddings(features, paths)[np.argsort(paths)]


def sizes(images, targets=None):
    targets = torch.zeros(len(images)).long() if targets is None else targets
    counts = find_clips(images.features, images.paths, targets).bincount()
    return sorted(counts[counts > 1].tolist())


def test_clips_are_found_by_name_or_in_the_given_order():
    assert sizes(video(0, 1, 2)) == [40] * 3
    features = np.concatenate([clip(30, 0), clip(50, 1)])
    hashed = [f"{number}.png" for number in np.random.default_rng(0).permutation(80)]
    assert sizes(Embeddings(features, hashed)) == sizes(Embeddings(features)) == [30, 50]


def test_a_noisy_camera_is_still_a_clip():
    noise = 1.5 * np.random.default_rng(1).normal(size=(60, 2000))
    assert sizes(Embeddings(clip(60, 0, width=2000) + noise)) == [60]


def test_a_flash_does_not_cut_a_clip():
    features = clip(60, 0)
    features[30] = np.random.default_rng(1).normal(3, 3, WIDTH)
    assert sizes(Embeddings(features)) == [60]


def test_photos_sorted_by_class_are_no_clips():
    assert sizes(clusters(50, seed=0, classes=range(8))) == []
    assert sizes(clusters(7, seed=0, classes=range(6))) == []
    few = clusters(6, seed=0, classes=range(12))
    assert sizes(few, torch.arange(12).repeat_interleave(6)) == []


def test_one_long_clip_is_held_out_in_blocks():
    blocks = sizes(Embeddings(clip(1500, 0)))
    assert 3 <= len(blocks) <= 15
    assert sum(blocks) == 1500


def test_frames_of_other_clips_are_flagged_near_alpha():
    others, rates = video(*range(100, 120)), []
    for seed in (0, 10, 20):
        detector = Detector().fit(video(*range(seed, seed + 4)))
        rates.append(detector.score(others).is_ood.mean())
    assert np.mean(rates) < 0.1
    assert detector.calibration.units == 4
    rate = 8 / 161
    expected = beta.ppf([0.025, 0.975], 5 * rate, 5 * (1 - rate))
    assert detector.calibration.rate_interval() == pytest.approx(expected, abs=0.02)
    assert detector.score(np.random.default_rng(0).normal(3, 5, (50, WIDTH))).is_ood.mean() > 0.9


def test_the_command_says_how_few_clips_there_are(cli):
    images = video(0, 1, 2)
    np.savez("frames.npz", features=images.features, paths=images.paths)
    said = cli("fit frames.npz").err
    assert re.search(r"It flags 0 to \d\d% .* just 3 independent clips.*tau-probe update", said)
    assert "about 5%" not in said
    assert "cannot be held on 3 independent" in cli("score frames.npz --fdr 0.1", code=1).err


@pytest.mark.parametrize("seeds", [(0,), (0, 1)])
def test_a_burst_promises_no_rate_and_says_what_to_add(seeds, cli):
    np.savez("burst.npz", features=np.concatenate([clip(60, seed) for seed in seeds]))
    assert "It flags" not in cli("fit burst.npz", warns="consecutive frames.*Add three or more").err
    assert "consecutive" in " ".join(cli("info").out.split())
    assert Probe.load("probe").update(video(2, 3)).info()["calibration_units"] == 2 + len(seeds)


def test_one_odd_clip_is_not_called_drift():
    detector = Detector().fit(video(0, 1, 2))
    (tally := PoolTally(detector.calibration)).add(np.full(40, 0.01))
    assert tally.has_drifted() is None


def test_frames_of_a_fitted_clip_neither_test_nor_calibrate():
    whole = [clip(80, seed) for seed in range(3)]
    probe = Probe.fit_features(np.concatenate([each[:40] for each in whole]))
    mixed = Embeddings(np.concatenate([whole[0][40:], *(clip(30, seed) for seed in (5, 6, 7))]))
    with pytest.warns(TauProbeWarning, match="40 of the test images are frames of a fitted clip"):
        assert evaluate(probe, mixed)["id_images"] == 90
    with pytest.warns(TauProbeWarning, match="40 of the calibration images are frames"):
        assert probe.calibrate(mixed).info()["calibration_units"] == 3
    with pytest.raises(TauProbeError, match="fewer than 3 clips"):
        probe.calibrate(Embeddings(clip(60, 9)))


@pytest.fixture
def footage():
    """Twelve clips of 12 frames, by class. A frame's number, divided by 12, is its clip's."""
    for number in range(144):
        values = clip(12, number // 12, width=48)[number % 12].reshape(4, 4, 3)
        (folder := Path("footage", "ab"[number // 72])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((40 * values).clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")


@near_duplicates
@poor_head
@some_strays
@too_few_to_calibrate
@tolerate(r"\d+ of the calibration images are frames of a fitted clip")
@pytest.mark.parametrize("command", ["train", "scal"])
def test_training_withholds_whole_clips(command, footage):
    if command == "train":
        probe = train("footage", withhold=0.3, **TINY)
    else:
        run_scal("footage", oracle=True, rounds=2, budget=30, withhold=0.3, **TINY)
        probe = Probe.load(next(Path().rglob("probe.json")).parent)
    images = probe.detector.model.fitted_images
    trained, withheld = (
        {int(Path(path).stem) // 12 for path in each.paths}
        for each in (images.sample, images.calibration)
    )
    assert len(withheld) >= 3
    assert not trained & withheld
