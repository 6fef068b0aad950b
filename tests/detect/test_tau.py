"""What `tau` learns. Here a view is damaged by noise, which also shows in one inner direction."""

import numpy as np
import pytest
import torch
from expected import unreliable_tau
from samples import clusters

from tau_probe import Detector, Embeddings, scorers
from tau_probe.core.metrics import auroc
from tau_probe.encode.degradations import degrade


def damaged(images, strength, seed):
    generator = torch.Generator().manual_seed(seed)
    noise, layers = torch.randn(2, *images.features.shape, generator=generator)
    layers[:, 0], layers[:, 1] = 10, 4 * strength + layers[:, 1]
    features = images.features + 3 * noise * torch.as_tensor(strength).reshape(-1, 1)
    return Embeddings(features, labels=images.labels, extras={"layers": layers})


@pytest.fixture(scope="module")
def known():
    plain = damaged(clusters(20, seed=0), 0, 0)
    strengths = torch.rand(3, 60, generator=torch.Generator().manual_seed(0))
    views = [damaged(plain, each, seed + 1).outputs for seed, each in enumerate(strengths)]
    plain.extras |= {f"view_{name}": torch.stack([v[name] for v in views], 1) for name in views[0]}
    return plain


def test_without_labels_the_temperature_learns_what_damage_looks_like(known):
    detector = Detector("tau").fit(known.labelled([None] * 60))
    fresh = clusters(20, seed=1)
    heat = [detector.score(damaged(fresh, each, 9)).temperature for each in (0, 0.3, 0.6, 1)]
    assert (np.diff(heat, axis=0) > 0).mean() > 0.9
    # Against the opposite change, which is as far from the known images, only learning can tell.
    more, less = (damaged(fresh, 0, 9) for _ in range(2))
    more.extras["layers"][:, 1] += 2
    less.extras["layers"][:, 1] -= 2
    assert (detector.score(more).score > detector.score(less).score).mean() > 0.7
    assert detector.scorers["tau"].damage.argmax() == 24 + 1


@unreliable_tau
def test_with_labels_an_image_between_two_classes_is_hot():
    a, b = (clusters(30, seed=1, classes=(each,)).features for each in (0, 1))
    trained, untrained = (Detector(scorers.Tau(n)).fit(clusters(20, seed=0)) for n in (40, 0))
    assert auroc(trained.score(a).temperature, trained.score((a + b) / 2).temperature) > 0.95
    assert np.ptp(untrained.score(torch.cat([a, (a + b) / 2])).score) == 0


def test_degraded_views_are_blurred_noisy_or_covered():
    pixels = np.random.default_rng(0).integers(100, 156, (40, 60, 3), dtype=np.uint8)
    kinds = set()
    for seed in range(12):
        view = degrade(pixels, np.random.default_rng(seed))
        assert (view.shape, view.dtype) == (pixels.shape, np.uint8)
        changed = (view != pixels).any(2)
        covered = len(np.unique(view[changed])) == 1
        kinds.add("covered" if covered else "blurred" if view.std() < pixels.std() else "noisy")
    assert kinds == {"covered", "blurred", "noisy"}
