"""The parts of a diagnosis, against independent implementations and hand-worked values."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from samples import clusters
from sklearn.kernel_ridge import KernelRidge

from tau_probe.detect.batches import Batch
from tau_probe.detect.lookalikes import Grouper
from tau_probe.diagnosis.degradation import causes
from tau_probe.diagnosis.folds import fit_folds
from tau_probe.diagnosis.graph import Links
from tau_probe.diagnosis.known_images import KnownImages
from tau_probe.diagnosis.novelty import _left_out
from tau_probe.report.diagnosis import _fair_share


def test_leaving_a_unit_out_is_refitting_without_it():
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(0)).double()
    kernel, units = (-torch.cdist(x, x)).exp(), torch.tensor([0, 1, 0, 2, 1, 0])
    targets = (torch.arange(12) < 6).double()
    found, alone = _left_out(kernel.clone(), targets, units)
    fit = KernelRidge(kernel="precomputed").fit(kernel[:-1, :-1], targets[:-1] - 0.5)
    assert float(alone[-1]) == pytest.approx(fit.predict(kernel[-1:, :-1])[0])
    for unit in range(3):
        rest = [row for row in range(12) if row >= 6 or units[row] != unit]
        fit = KernelRidge(kernel="precomputed").fit(kernel[rest][:, rest], targets[rest] - 0.5)
        assert (kernel @ found[unit]).numpy() == pytest.approx(fit.predict(kernel[:, rest]))


def test_smoothing_by_hand():
    # Two images are each other's only neighbour: f = 0.4 g + 0.6 (the other's f). A third has none.
    cosines = torch.full([3, 3], -torch.inf)
    cosines[0, 1] = cosines[1, 0] = 0.5
    smoothed = Links(cosines).smooth(torch.tensor([1.0, 0.0, 7.0]))
    assert smoothed.tolist() == pytest.approx([0.625, 0.375, 7], abs=0.005)


def test_a_fold_whitens_by_the_shrunk_covariance_of_its_own_images(feature_probe):
    known = KnownImages.of(feature_probe.detector)
    fold, fitted = (
        fit_folds(known, feature_probe.detector.model)[0],
        known.fitting.take(known.splits[0].fitted),
    )
    unit = torch.nn.functional.normalize(fitted.unit - fitted.unit.mean(0)).double().numpy()
    means = np.stack([unit[fitted.targets == k].mean(0) for k in range(3)])
    covariance = np.cov((unit - means[fitted.targets]).T, bias=True)
    shrunk = 0.3 * covariance + 0.7 * covariance.trace() / 24 * np.eye(24)
    centred = unit - unit.mean(0)
    expected = centred @ np.linalg.inv(shrunk) @ centred.T
    whitened = fold.whiten(Batch(fitted.outputs)).numpy()
    found = whitened @ whitened.T
    assert found / found.trace() == pytest.approx(expected / expected.trace(), abs=1e-6)


def test_two_kinds_that_are_both_far_away_are_two_groups():
    known, far = clusters(30, seed=0), clusters(20, seed=1, classes=(5, 6))
    features = far.features - 3 * known.features.mean(0)
    numbers = Grouper(features, known.features)(features)
    assert {tuple(part.unique().tolist()) for part in numbers.split(20)} == {(1,), (2,)}


CHANGES = {
    "blur": lambda image, _: image.filter(ImageFilter.GaussianBlur(2)),
    "noise": lambda image, random: Image.fromarray(
        random.normal(np.asarray(image), 12).clip(0, 255).astype(np.uint8)
    ),
    "underexposure": lambda image, _: image.point(lambda level: level // 2),
    "overexposure": lambda image, _: image.point(lambda level: min(255, 1.4 * level)),
    None: lambda image, _: image,
}


@pytest.mark.parametrize("cause", CHANGES)
def test_each_degradation_is_named_alone(cause):
    random = np.random.default_rng(0)
    tiles = random.integers(40, 180, (20, 6, 6), np.uint8)
    images = [Image.fromarray(each).resize((64, 64), Image.Resampling.NEAREST) for each in tiles]
    changed = [CHANGES[cause](image, random) for image in images[10:]]
    assert causes(images[:10], changed) == ([cause] if cause else [])
    assert causes(images[:3], changed) is None


def test_small_groups_are_shown_whole_and_large_ones_share_the_rest():
    assert _fair_share([10, 500, 30, 900], 240) == 100
    assert _fair_share([10, 30], 240) == 30
