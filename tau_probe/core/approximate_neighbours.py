"""Neighbour search in near-linear time, for banks too large to compare with every query.

This is an inverted file index: k-means cuts the bank into cells, and a query is compared only with
the cells whose centres are nearest to it.
"""

import torch
from torch import Tensor

from .clusters import kmeans
from .neighbours import Neighbours, nearest

# These trade recall for time. A query meets about _CELL_ROWS * _CELLS_SEARCHED rows of the bank.
_EXACT_UP_TO = 8000
_CELL_ROWS = 400
_CELLS_SEARCHED = 4
# The cells only have to be roughly even, so k-means gets a sample and few rounds.
_SAMPLED_ROWS_PER_CELL = 50
_KMEANS_ROUNDS = 4


def approximate_nearest(
    queries: Tensor, bank: Tensor, count: int, generator: torch.Generator
) -> Neighbours:
    """`nearest` for unit vectors on the CPU. A small bank is searched exactly.

    There are always `count` columns. Where too few neighbours were found, the row is -1 and the
    similarity minus infinity.
    """
    similarity = torch.full([len(queries), count], -torch.inf)
    rows = torch.full([len(queries), count], -1)
    centres = _cell_centres(bank, generator)
    bank_by_cell = _rows_by_cell(bank, centres, 1)
    queries_by_cell = _rows_by_cell(queries, centres, _CELLS_SEARCHED)
    for members, asking in zip(bank_by_cell, queries_by_cell, strict=True):
        found = nearest(asking, bank[members], count, lambda block: queries[block])
        best = torch.cat([similarity[asking], found.similarity], 1).topk(count)
        pooled_rows = torch.cat([rows[asking], members[found.rows]], 1)
        similarity[asking] = best.values
        rows[asking] = pooled_rows.gather(1, best.indices)
    return Neighbours(similarity, rows)


def _cell_centres(bank: Tensor, generator: torch.Generator) -> Tensor:
    if len(bank) <= _EXACT_UP_TO:
        return bank[:1]  # One cell holds everything.
    cells = len(bank) // _CELL_ROWS
    sample = bank[torch.randperm(len(bank), generator=generator)[: _SAMPLED_ROWS_PER_CELL * cells]]
    return kmeans(sample, sample[:cells], _KMEANS_ROUNDS).centres


def _rows_by_cell(unit: Tensor, centres: Tensor, cells_per_row: int) -> tuple[Tensor, ...]:
    """For each centre, the rows that have it among their `cells_per_row` nearest."""
    cells = nearest(unit, centres, cells_per_row).rows
    sizes = cells.flatten().bincount(minlength=len(centres)).tolist()
    return (cells.flatten().argsort(stable=True) // cells.shape[1]).split(sizes)
