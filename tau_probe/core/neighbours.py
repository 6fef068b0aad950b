"""Exact nearest-neighbour search.

`top_products` and `least_squared_distance` take all the queries at once, with no loop, so a scorer
that calls them exports to ONNX with a free batch size. The other functions work through any number
of queries in bounded memory. Results lie on the bank's device. A dot product is a cosine only if
the caller gives unit vectors.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Bounds on memory: one block holds at most 32 MB of float32 products, and this many queries.
_PRODUCTS_AT_ONCE = 2**23
_QUERIES_AT_ONCE = 4096

# Turns one block of queries into vectors. The queries can then be raw features or row numbers,
# and no transformed copy of them all is ever held.
Transform = Callable[[Tensor], Tensor]


class Neighbours(NamedTuple):
    """Each query's neighbours, best first. Both tensors are [queries, count]."""

    similarity: Tensor
    rows: Tensor


def top_products(
    queries: Tensor, bank: Tensor, count: int = 1, *, excluded: Tensor | None = None
) -> Tensor:
    """The `count` largest dot products of queries [..., D] with the bank, or all if it is smaller.

    `excluded` [..., bank rows] marks the pairs to pass over.
    """
    products = queries @ bank.T
    if excluded is not None:
        products = products.masked_fill(excluded, -torch.inf)
    if count == 1:
        return products.amax(-1, keepdim=True)
    return products.topk(min(count, len(bank))).values


def least_squared_distance(queries: Tensor, bank: Tensor) -> Tensor:
    """The squared Euclidean distance to the nearest row. Rounding can take it just below zero."""
    return (bank.square().sum(1) - 2 * queries @ bank.T).amin(1) + queries.square().sum(1)


def product_blocks(
    queries: Tensor, bank: Tensor, transform: Transform | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of queries as a slice, with its dot products [block, bank rows].

    Write what you keep of a block into a tensor that was made beforehand. Small results that are
    allocated between the large blocks stop the heap from shrinking.
    """
    for block, vectors in _blocks(queries, bank, transform):
        yield block, vectors @ bank.T


def nearest(
    queries: Tensor, bank: Tensor, count: int = 1, transform: Transform | None = None
) -> Neighbours:
    """The `count` rows of the bank with the largest dot products, or all if it is smaller."""
    count = min(count, len(bank))
    similarity = bank.new_empty(len(queries), count)
    rows = torch.empty_like(similarity, dtype=torch.long)
    for block, products in product_blocks(queries, bank, transform):
        # Unlike topk, max promises the first of several equal rows.
        found = products.max(1, keepdim=True) if count == 1 else products.topk(count)
        similarity[block], rows[block] = found.values, found.indices
    return Neighbours(similarity, rows)


def best_similarity(queries: Tensor, bank: Tensor, transform: Transform | None = None) -> Tensor:
    """Each query's largest cosine to a bank of unit vectors, or -1 if the bank is empty."""
    if not len(bank):
        return queries.new_full([len(queries)], -1.0)
    return mean_similarity(queries, bank, range(1), transform)


def mean_similarity(
    queries: Tensor, bank: Tensor, ranks: range, transform: Transform | None = None
) -> Tensor:
    """Each query's mean dot product with its neighbours of these ranks. Rank 0 is the nearest."""
    means = bank.new_empty(len(queries))
    for block, vectors in _blocks(queries, bank, transform):
        means[block] = top_products(vectors, bank, ranks.stop)[:, ranks.start :].mean(1)
    return means


def nearest_distance(queries: Tensor, bank: Tensor, transform: Transform | None = None) -> Tensor:
    """Each query's Euclidean distance to the nearest row, or infinity if the bank is empty."""
    distances = queries.new_full([len(queries)], torch.inf)
    if len(bank):
        for block, vectors in _blocks(queries, bank, transform):
            distances[block] = torch.cdist(vectors, bank).amin(1)
    return distances


def _blocks(
    queries: Tensor, bank: Tensor, transform: Transform | None
) -> Iterator[tuple[slice, Tensor]]:
    size = min(_QUERIES_AT_ONCE, _PRODUCTS_AT_ONCE // max(len(bank), 1))
    size = max(size, 1)
    for start in range(0, len(queries), size):
        block = slice(start, start + size)
        yield block, transform(queries[block]) if transform else queries[block]
