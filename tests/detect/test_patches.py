"""The patch scorers on made-up grids, against plain NumPy and hand-worked values."""

import numpy as np
import pytest
import torch
from expected import too_few_to_calibrate
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from tau_probe import Detector, Embeddings, Probe, TauProbeError, TauProbeWarning, scorers
from tau_probe.core import metrics
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.patches import maps, models
from tau_probe.detect.patches.pixel_metrics import pixel_metrics
from tau_probe.detect.patches.samples import farthest_first
from tau_probe.encode import patch_spill

WIDTH = 12
NAMES = ("patch:bank=64", "patch-fre", "inspect:bank=64")
LEFT, RIGHT, ODD = 3 * np.eye(WIDTH)[:3]


def parts(count, seed, fault=None, shapes=((8, 10),)):
    """Grids with one kind of patch on the left and another on the right."""
    random, grids = np.random.default_rng(seed), []
    for number in range(count):
        rows, columns = shapes[number % len(shapes)]
        grid = np.where(np.arange(columns)[:, None] < columns // 2, LEFT, RIGHT)
        grid = grid + random.normal(0, 0.15, (rows, columns, WIDTH))
        if fault == "spot":
            grid[2:4, 6:8] += ODD
        grids.append((grid[:, ::-1] if fault == "swapped" else grid).astype(np.float32))
    features = random.normal(5, 1, (count, 20))
    features[:, 0] += 20 * (fault == "whole")
    return Embeddings(features, extras={"patches": grids})


def flat(images):
    patches = images.extras["patches"]
    return np.concatenate([patches.grid(i).flatten(0, 1).double() for i in range(len(images))])


def top_five(distances, images):
    return np.sort(distances.reshape(len(images), -1))[:, -5:].mean(1)


@too_few_to_calibrate
def test_patch_is_the_distance_to_the_nearest_whitened_ray():
    known, queries = parts(3, 0), parts(2, 1, "spot")
    ours, theirs = (normalize(flat(each) - flat(known).mean(0)) for each in (known, queries))
    moment = ours.T @ ours / len(ours)
    precision = np.linalg.inv(moment + 0.01 * np.trace(moment) / WIDTH * np.eye(WIDTH))
    steps = (theirs @ precision @ ours.T / np.diag(ours @ precision @ ours.T)).clip(0)
    gaps = theirs[:, None] - steps[..., None] * ours
    expected = np.sqrt(np.einsum("qbi,ij,qbj->qb", gaps, precision, gaps).min(1))
    found = Detector("patch").fit(known).score(queries).score
    assert found == pytest.approx(top_five(expected, queries), rel=0.01)


@too_few_to_calibrate
def test_patch_fre_is_the_pca_residual():
    known, queries = parts(3, 0), parts(2, 1, "spot")
    ours, theirs = (normalize(flat(each) - flat(known).mean(0)) for each in (known, queries))
    pca = PCA(0.97).fit(ours)
    expected = np.linalg.norm(theirs - pca.inverse_transform(pca.transform(theirs)), axis=1)
    found = Detector(scorers.PatchFRE(0.97)).fit(known).score(queries).score
    assert 1 < pca.n_components_ < WIDTH - 1
    assert found == pytest.approx(top_five(expected, queries), rel=0.01)


def test_whole_images_are_compared_by_a_floored_mahalanobis_distance():
    known, queries = np.split(np.random.default_rng(0).normal(size=(14, 30)), [10])
    covariance = np.cov(known.T, bias=True)
    precision = np.linalg.inv(np.eye(30) + covariance / (0.1 * np.trace(covariance) / 10))
    model = models.WholeImages()
    model.fit(torch.tensor(known))
    expected = cdist(queries, known, "mahalanobis", VI=precision).min(1)
    assert model(torch.tensor(queries)).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(32, 48), (5, 23)])
def test_cells_average_what_they_cover(shape):
    grid = np.random.default_rng(0).normal(size=(*shape, 3)).astype(np.float32)
    expected = grid.repeat(16, 0).repeat(16, 1).reshape(16, shape[0], 16, shape[1], 3).mean((1, 3))
    assert models.cells(torch.tensor(grid)).numpy() == pytest.approx(expected, abs=1e-4)


def test_the_bank_covers_rare_patches_and_repeats_none():
    points = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0))
    points[100:140] = 50 * torch.arange(1, 41)[:, None]
    assert set(range(100, 140)) <= set(farthest_first(points, 50).tolist())
    assert sorted(farthest_first(torch.zeros(70, 4), 100).tolist()) == list(range(70))


@pytest.mark.parametrize("name", NAMES)
def test_a_spot_is_flagged_and_boxed_while_good_images_show_nothing(name):
    shapes = ((8, 10), (6, 12))
    probe = Probe.fit_features(parts(60, 0, shapes=shapes), scorer=name, alpha=0.1)
    good, bad = (probe.score_features(parts(*a, shapes)) for a in ((150, 1, None), (4, 2, "spot")))
    assert 0.01 < good.is_ood.mean() < 0.22
    assert bad.is_ood.all()
    assert bad.box == [[6, 2, 8, 4]] * 4
    assert [each.shape for each in bad.map[:2]] == list(shapes)
    assert [each.max() for each in good.map] == list(good.score)
    assert list(good.score > good.map.threshold) == list(good.is_ood)
    assert [box is not None for box in good.box] == list(good.is_ood)
    probe.save("probe")
    again = Probe.load("probe").score_features(parts(4, 2, "spot", shapes))
    assert np.array_equal(again.map[3], bad.map[3])


@pytest.mark.parametrize("fault", ["swapped", "whole"])
def test_inspect_catches_what_no_patch_shows(fault):
    detector = Detector("inspect:bank=64,patch:bank=64").fit(parts(30, 0))
    good, bad = detector.score(parts(20, 1)).scores, detector.score(parts(20, 2, fault)).scores
    assert metrics.auroc(good["inspect"], bad["inspect"]) == 1
    assert metrics.auroc(good["patch"], bad["patch"]) < 0.8


def test_inspect_joins_its_components_by_a_sharpened_log_sum_exp():
    scorer = scorers.Inspection(residual=True)
    scorer.offsets, scorer.spreads = torch.tensor([2.0, 0, 0, 1]), torch.tensor([0.1, 1, 1, 0.5])
    # The residual stands 3 deviations high, the cells 1, and the others at their means.
    joined = np.log(1 + np.exp(2) + 1 + np.exp(6)) / 2
    found = scorer.combine(torch.tensor([[2.0, 1, 0, 2.5, 9, 9]]))
    assert found.item() == pytest.approx(np.exp(2) * (1 + 0.1 * joined))


def test_a_place_is_scaled_by_its_usual_residual():
    grids = torch.tensor([0.0, 1, 1, 2]).repeat_interleave(4).expand(12, 16, 16)[..., None]
    images = Embeddings(torch.zeros(12, 1), extras={"patches": grids})
    places = models.PlaceScale()
    places.fit(FittingSet(images.outputs, torch.zeros(12).long(), 0), lambda grid: grid[..., 0])
    # Twelve images earn 12/16 of each difference from the mean, and no scale is under 0.75.
    expected = [1 / 0.75, 1, 1, 1 / 1.75]
    assert places(torch.ones(1, 16, 16))[0, 5, ::4].tolist() == pytest.approx(expected)


def test_the_less_aligned_the_images_the_less_cells_and_the_whole_image_count():
    # Places differ with variance 1 in each of 3 dimensions, and images with variance 3.
    random = np.random.default_rng(0)
    sides = np.repeat([-1.0, 1.0], 8)[:, None]
    grids = sides + random.normal(0, 3**0.5, (100, 16, 16, 3))
    images = Embeddings(torch.zeros(100, 1), extras={"patches": grids})
    known, scorer = FittingSet(images.outputs, torch.zeros(100).long(), 0), scorers.Inspection()
    scorer.prepared(known).layout.fit(known)
    assert scorer.layout.alignment() == pytest.approx(0.25, abs=0.02)
    scorer.tune(known, torch.tensor([-1.0, -1, 0, 1, 1])[:, None].expand(5, 6), None)
    assert scorer.offsets.tolist() == pytest.approx([0, 1.5, 1.5, 0.25], abs=0.04)


def test_the_scale_by_place_is_dropped_if_it_spreads_the_held_out_scores():
    known = textured(20, 0)
    scorer = Detector("inspect:bank=64").fit(known).scorers["inspect"]
    batch, steps = Batch(known.outputs), torch.tensor([-1.0, -1, 0, 1, 1])[:, None]
    scorer.places.scale[:, :8] = 2
    for spread, is_scaled in ((1.3, True), (1.5, False)):
        scorer.tune(None, steps * torch.tensor([spread, 1, 1, spread, 1, 1]), None)
        assert scorer.spreads[[0, 3]].tolist() == pytest.approx([spread if is_scaled else 1] * 2)
        measures = scorer.measure(batch)
        assert torch.allclose(measures[:, [0, 3]], measures[:, 4:]) != is_scaled


def textured(count, seed, mark=None, depth=0.9):
    """Noise in 48 dimensions. A mark is a faint line of five patches, along one of them."""
    random = np.random.default_rng(seed)
    grids = random.normal(0, 1, (count, 8, 10, 48)).astype(np.float32)
    grids[..., 40:] *= 0.2
    if mark is not None:
        grids[:, 3, 2:7, mark] += depth
    return Embeddings(random.normal(5, 1, (count, 20)), extras={"patches": grids})


def as_junk(images):
    return images.labelled(["_junk"] * len(images))


def test_a_mark_outside_the_principal_axes_shows_in_the_residual():
    known, good, marked = textured(30, 0), textured(30, 1), textured(30, 2, mark=47, depth=4)
    scorer = Detector("inspect:bank=64").fit(known).scorers["inspect"]
    residual = Detector("patch-fre").fit(known).score(marked).score
    measures = [scorer.measure(Batch(each.outputs))[:, 3].exp().numpy() for each in (good, marked)]
    assert measures[1] == pytest.approx(residual, rel=0.1)
    assert metrics.auroc(*measures) > 0.95


def test_junk_teaches_a_faint_mark_and_alpha_holds():
    known, good, marked = textured(60, 0), textured(150, 1), textured(40, 2, mark=47)
    junk = as_junk(textured(3, 3, mark=47))
    before, after = (
        Detector("inspect:bank=64", alpha=0.1).fit(images)
        for images in (known, Embeddings.concatenate([known, junk]))
    )
    found, passed = after.score(marked), after.score(good)
    assert before.score(marked).is_ood.mean() < 0.6 < 0.9 < found.is_ood.mean()
    assert 0.02 < passed.is_ood.mean() < 0.2
    for result in (found, passed):
        assert [each.max() for each in result.map] == list(result.score)
    peaks = [np.unravel_index(each.argmax(), each.shape) for each in found.map]
    assert all(row == 3 and 2 <= column < 7 for row, column in peaks)


def test_a_saved_probe_keeps_one_defect_while_it_learns_another():
    known, first = textured(40, 0), as_junk(textured(4, 3, mark=47))
    Probe.fit_features(Embeddings.concatenate([known, first]), scorer="inspect:bank=64").save("p")
    probe, second = Probe.load("p"), as_junk(textured(4, 4, mark=46))
    marked = [textured(30, 5, mark) for mark in (47, 46)]
    before = probe.score_features(marked[0]).score
    with pytest.raises(TauProbeError, match="some were not files"):
        probe.update(second)
    assert list(probe.score_features(marked[0]).score) == list(before)
    probe.update([known, second]).save("p")
    probe = Probe.load("p")
    assert "8 junk images" in probe.info()["chose"]["inspect"]
    untaught = Detector("inspect:bank=64").fit(known)
    for each in marked:
        assert probe.score_features(each).is_ood.mean() > untaught.score(each).is_ood.mean() + 0.3


def test_each_class_keeps_its_own_threshold_on_the_map():
    known, images = parts(60, 0), parts(60, 1)
    for each in (known, images):
        each.features[::2] += 10 * torch.eye(20)[0]
    detector = Detector("patch:bank=64", 0.3, per_class=True).fit(known, ["a", "b"] * 30)
    found = detector.score(images)
    assert len(set(found.map.threshold)) == 2
    assert list(found.score > found.map.threshold) == list(found.is_ood)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("name", NAMES)
def test_a_few_images_rank_and_locate_with_no_threshold(name, count):
    with pytest.warns(TauProbeWarning, match="no image can be flagged"):
        detector = Detector(name).fit(parts(count, 0))
    good, bad = detector.score(parts(5, 1)), detector.score(parts(5, 2, "spot"))
    assert good.score.max() < bad.score.min()
    assert bad.box[0] == [6, 2, 8, 4]
    assert np.isnan(bad.map.threshold).all()


def test_a_large_fit_keeps_a_bounded_share_of_patches_and_some_of_every_class(monkeypatch):
    monkeypatch.setattr(patch_spill, "_SAMPLED_PATCHES", 40 * 256)
    monkeypatch.setattr("tau_probe.core.patches._BYTES_IN_MEMORY", 10_000)
    images = parts(400, 0).labelled(["common"] * 389 + ["_junk"] * 8 + ["rare"] * 3)
    keeper = patch_spill.PatchSpiller(400, sampled=True)
    kept = Embeddings.concatenate(keeper(images[i : i + 16]) for i in range(0, 400, 16))
    present = kept.extras["patches"].present
    assert 38 < present.sum() < 73
    assert present[-11:].all()
    assert flat(kept[-2:]) == pytest.approx(flat(images[-2:]), abs=2e-3)
    detector = Detector("inspect:bank=64").fit(kept)
    assert detector.calibration.size == present.sum() - 8
    assert detector.score(parts(3, 1, "spot")).is_ood.all()


@too_few_to_calibrate
def test_what_is_missing_or_broken_is_named():
    known = parts(3, 0)
    with pytest.raises(TauProbeError, match="need the images themselves"):
        Detector("patch").fit(known.features)
    detector = Detector("patch").fit(known)
    with pytest.raises(TauProbeError, match="need the images themselves"):
        detector.score(known.features)
    with pytest.raises(TauProbeError, match="gives no maps"):
        Detector("knn").fit(known.features).score(known.features).map[0]
    with pytest.raises(TauProbeError, match="rows, columns, width"):
        Embeddings(known.features, extras={"patches": np.ones((3, 4))})
    known.extras["patches"].grids[1][0, 0, 0] = torch.nan
    found = detector.score(known)
    assert [bool(error) for error in found.error] == [False, True, False]
    assert found.map[2].max() == found.score[2]
    with pytest.raises(TauProbeError, match="has no map: the features are NaN"):
        found.map[1]


def test_a_map_rises_only_around_its_peak():
    distances = torch.ones(1, 9, 9)
    distances[0, 4, 4] = 3
    raised = maps.with_peaks(distances, torch.tensor([10.0]))[0]
    assert (raised[4, 4], raised[0, 0]) == pytest.approx((10, 1))


def test_pixel_auroc_is_scikit_learns():
    random = np.random.default_rng(0)
    masks = [random.random(shape) < 0.2 for shape in ((30, 40), (20, 20))]
    values = [random.random(mask.shape) + 0.3 * mask + 0.1 for mask in masks]
    expected = roc_auc_score(*(np.concatenate([v.ravel() for v in x]) for x in (masks, values)))
    found = pixel_metrics(zip(values, masks, strict=True), 1.4)
    assert found[0] == pytest.approx(expected, abs=1e-4)


def test_pro_weighs_a_small_defect_as_a_large_one():
    # Nine pixels found at once, and one found after 3 of the 20 good pixels, which is 15%.
    values = np.array([[9.0] * 9 + [5] * 3 + [1] * 17 + [4]])
    mask = np.array([[True] * 9 + [False] * 20 + [True]])
    assert pixel_metrics([(values, mask)], 9) == pytest.approx((0.985, 0.75))
    assert pixel_metrics([(values, mask & False)], 9) is None
