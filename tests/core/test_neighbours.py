"""Neighbour search, against scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from torch.nn import functional as F

from tau_probe.core import approximate_neighbours, neighbours
from tau_probe.core.approximate_neighbours import approximate_nearest


def unit_rows(count, seed, width=16):
    return F.normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(seed)))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(neighbours, "_PRODUCTS_AT_ONCE", 7 * 40)


@pytest.mark.parametrize("count", [1, 5, 100])
def test_nearest_is_scikit_learns(count):
    queries, bank = 3 * unit_rows(30, 0), unit_rows(40, 1)
    search = NearestNeighbors(n_neighbors=min(count, 40), metric="cosine").fit(bank)
    distances, rows = search.kneighbors(queries)
    found = neighbours.nearest(queries, bank, count, F.normalize)
    assert found.rows.tolist() == rows.tolist()
    assert found.similarity.numpy() == pytest.approx(1 - distances, abs=1e-5)
    at_once = neighbours.top_products(queries, bank, count)
    assert at_once.numpy() == pytest.approx(3 * (1 - distances), abs=1e-5)


def test_no_block_is_larger_than_the_bound():
    blocks = neighbours.product_blocks(unit_rows(30, 0), unit_rows(40, 1))
    assert [len(products) for _, products in blocks] == [7, 7, 7, 7, 2]


def test_ranks_and_exclusions():
    query, bank = torch.ones(1, 1), torch.tensor([[2.0], [8.0], [4.0], [1.0]])
    assert neighbours.mean_similarity(query, bank, range(1, 3)).tolist() == [3]
    assert neighbours.top_products(query, bank, excluded=bank.T > 5).tolist() == [[4]]


def test_euclidean_distances_are_scipys():
    queries, bank = 2 * unit_rows(30, 0), unit_rows(40, 1) * torch.linspace(1, 3, 40)[:, None]
    expected = cdist(queries, bank).min(1)
    assert neighbours.nearest_distance(queries, bank).numpy() == pytest.approx(expected, abs=1e-5)
    squared = neighbours.least_squared_distance(queries, bank)
    assert squared.numpy() == pytest.approx(expected**2, abs=1e-5)


def test_nothing_is_near_an_empty_bank():
    queries, empty = unit_rows(2, 0), unit_rows(0, 0)
    assert neighbours.best_similarity(queries, empty).tolist() == [-1, -1]
    assert neighbours.nearest_distance(queries, empty).tolist() == [np.inf, np.inf]
    found = approximate_nearest(queries, queries, 3, torch.Generator())
    assert found.rows.tolist() == [[0, 1, -1], [1, 0, -1]]


def test_cells_find_the_neighbours_that_a_full_search_does(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    bank = F.normalize(torch.randn(3000, 32, generator=generator))
    queries = F.normalize(bank + 0.04 * torch.randn(3000, 32, generator=generator))
    monkeypatch.setattr(neighbours, "_PRODUCTS_AT_ONCE", 10_000)
    monkeypatch.setattr(approximate_neighbours, "_EXACT_UP_TO", 100)
    monkeypatch.setattr(approximate_neighbours, "_CELL_ROWS", 50)
    found = approximate_nearest(queries, bank, 2, generator).rows[:, 0]
    assert (found == torch.arange(3000)).float().mean() > 0.98
