"""Clustering: k-means, average linkage and connected components."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .linear_algebra import centred_on
from .neighbours import nearest

# Bounds on the time that `stand_in_classes` takes.
_MAX_FOR_MEDOIDS = 1000
_KMEANS_ROUNDS = 15


class Clusters(NamedTuple):
    centres: Tensor  # [clusters, D], at unit length
    labels: Tensor  # [N]: each row's cluster, numbered from 0 with no gaps


def kmeans(unit: Tensor, centres: Tensor, rounds: int) -> Clusters:
    """Spherical k-means from these first centres. A cluster that loses all its rows is dropped.

    It is written in torch because scikit-learn's is Euclidean and cannot run on a GPU.
    """
    for _ in range(rounds):
        used, labels = nearest(unit, centres).rows[:, 0].unique(return_inverse=True)
        centres = cluster_centres(unit, labels, len(used))
    return Clusters(centres, labels)


def stand_in_classes(features: Tensor, count: int) -> Clusters:
    """k-means on the cosines between centred features, for images that have no classes."""
    unit = centred_on(features)(features)
    # From random centres, the clusters and so the false-alarm rate would swing with the seed.
    first = medoids(unit[:: 1 + len(unit) // _MAX_FOR_MEDOIDS], count)
    return kmeans(unit, first, _KMEANS_ROUNDS)


def medoids(unit: Tensor, count: int) -> Tensor:
    """First centres that no seed decides: each row in turn adds most to all rows' best cosine.

    Memory grows with the square of N.
    """
    cosines = unit @ unit.T
    best, rows = torch.zeros_like(cosines[0]), []
    for _ in range(count):
        rows.append(int((cosines - best).clamp(min=0).sum(1).argmax()))
        best = best.maximum(cosines[rows[-1]])
    return unit[rows]


def cluster_centres(unit: Tensor, labels: Tensor, count: int) -> Tensor:
    """The mean direction of each of `count` clusters."""
    sums = unit.new_zeros(count, unit.shape[1])
    return F.normalize(sums.index_add_(0, labels.to(unit.device), unit))


def average_linkage(unit: Tensor, threshold: float) -> Tensor:
    """Label two or more unit vectors from 0, on the CPU. Memory grows with the square of N.

    Two clusters are merged while the mean cosine between their rows is at least `threshold`.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    cosines = (unit @ unit.T).cpu().double()
    # Half the squared distance. That is 1 - cosine, and also 0 between two zero vectors.
    half_lengths = cosines.diagonal() / 2
    distances = (half_lengths[:, None] + half_lengths - cosines).clamp(min=0)
    tree = linkage(squareform(distances.numpy(), checks=False), "average")
    return torch.from_numpy(fcluster(tree, 1 - threshold, "distance")).long() - 1


def connected_components(count: int, edges: Tensor) -> Tensor:
    """For each of `count` rows, the first row that a chain of `edges` [E, 2] joins it to."""
    first, second = edges.numpy().T
    if (first == second).all():  # Most data has no edges, and SciPy is slow to import.
        return torch.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    _, components = csgraph.connected_components(graph, directed=False)
    _, first_rows = np.unique(components, return_index=True)
    return torch.from_numpy(first_rows[components])
