"""Clusters and near-duplicates, against scikit-learn and hand-worked values."""

import math

import pytest
import torch
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional as F

from tau_probe.core import clusters, duplicates


def on_a_circle(*degrees):
    angles = torch.tensor(degrees) * math.pi / 180
    return torch.stack([angles.cos(), angles.sin()], 1)


def random_rows(count, seed=0):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))


def test_kmeans_moves_its_centres_and_drops_an_empty_one():
    found = clusters.kmeans(on_a_circle(0, 20, 80, 100), on_a_circle(0, 230, 10), rounds=3)
    assert found.labels.tolist() == [0, 0, 1, 1]
    assert found.centres.numpy() == pytest.approx(on_a_circle(10, 90).numpy(), abs=1e-6)


@pytest.mark.parametrize("threshold", [0.1, 0.4])
def test_average_linkage_is_scikit_learns(threshold):
    unit = F.normalize(random_rows(60)[:, :5])
    peer = AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=1 - threshold
    )
    labels = clusters.average_linkage(unit, threshold)
    assert adjusted_rand_score(peer.fit_predict(unit), labels) == 1
    assert labels.min() == 0


def test_components_are_named_by_their_first_row():
    edges = torch.tensor([[5, 3], [3, 1], [4, 2]])
    assert clusters.connected_components(7, edges).tolist() == [0, 1, 2, 1, 2, 1, 6]
    assert clusters.connected_components(2, edges[:0]).tolist() == [0, 1]


def test_groups_follow_the_threshold_and_stay_within_a_class():
    # Squared distances of about 0.5% and 4% of that between two unrelated rows.
    features = random_rows(100)
    features[[10, 99]] = features[0] + 0.1 * random_rows(2, 1)
    features[20] = features[1] + 0.3 * random_rows(1, 2)
    targets = (torch.arange(100) == 99).long()
    for threshold, expected in ((0.001, [10, 20, 99]), (0.015, [0, 20, 99]), (0.1, [0, 1, 99])):
        groups = duplicates.near_duplicate_groups(features, targets, threshold)
        assert groups.first_rows[[10, 20, 99]].tolist() == expected
    queries = torch.cat([features[50:51] + 0.1 * random_rows(1, 3), random_rows(1, 4)])
    assert duplicates.duplicates_of_known(queries, features, targets).tolist() == [True, False]
    assert not duplicates.duplicates_of_known(queries, features, targets, 0.001).any()


def test_the_finders_threshold_is_a_share_of_the_mean_squared_distance():
    # The four ordered pairs of 99 and 101 have a mean squared distance of 2, so the radius is 0.5.
    finder = duplicates.DuplicateFinder(torch.tensor([[99.0], [101.0]]), threshold=0.125)
    rows = torch.tensor([[100.45], [100.55], [98.0]])
    assert finder.found_in(rows, torch.tensor([[100.0]])).tolist() == [True, False, False]
    assert finder.repeated(rows).tolist() == [False, True, False]


def test_the_graph_proposes_neighbours_and_scales_the_limit_by_a_farther_one():
    unit = on_a_circle(0, 10, 60, 180)
    graph = duplicates.NeighbourGraph(
        unit, torch.tensor([0]), torch.arange(4), 5, torch.Generator()
    )
    pairs = graph.candidates(1)
    assert pairs.tolist() == [[0, 1]]
    assert graph.distances(pairs).item() == pytest.approx(1 - math.cos(math.radians(10)), abs=1e-6)
    assert graph.limits(pairs, 0.3, typical_rank=2).item() == pytest.approx(0.3 * 0.5)
    assert graph.limits(pairs, 0.3, typical_rank=4).item() == 0


def test_medoids_take_the_middle_of_each_clump_the_largest_first():
    unit = on_a_circle(0, 5, 10, 120, 125, 130, 135, 140)
    assert torch.equal(clusters.medoids(unit, 2), unit[[5, 1]])
