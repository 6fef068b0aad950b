"""PCA against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from tau_probe.core import linear_algebra


def centred_rows(count, width):
    rows = np.random.default_rng(0).normal(size=(count, width)) * 0.7 ** np.arange(width)
    return torch.tensor(rows - rows.mean(0))


@pytest.mark.parametrize("shape", [(50, 12), (10, 30)])
def test_principal_axes_are_scikit_learns(shape):
    rows = centred_rows(*shape)
    peer = PCA(0.95).fit(rows.numpy())
    found = linear_algebra.principal_axes_of_blocks(rows.split(7), *shape)
    rank = found.rank_for(0.95)
    assert rank == peer.n_components_
    assert found.scatter[:rank].numpy() == pytest.approx(peer.singular_values_**2)
    cosines = peer.components_ @ found.leading(rank).numpy()
    assert np.abs(cosines) == pytest.approx(np.eye(rank), abs=1e-5)


def test_axes_that_the_rows_do_not_span_add_nothing_to_a_projection():
    rows = 1e6 * centred_rows(4, 30).repeat(3, 1)
    axes = linear_algebra.principal_axes(rows).axes
    projection = np.linalg.pinv(rows.numpy(), 1e-9) @ rows.numpy()
    assert (axes @ axes.T).numpy() == pytest.approx(projection)


def test_approximate_axes_hold_nearly_as_much_variance():
    rows = centred_rows(200, 20)
    axes = linear_algebra.approximate_principal_axes(rows, 4, torch.Generator().manual_seed(0))
    best = (PCA(4).fit(rows.numpy()).singular_values_ ** 2).sum()
    assert float((rows @ axes).square().sum()) == pytest.approx(best, rel=0.005)
