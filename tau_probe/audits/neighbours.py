"""A compact space for many images, and their nearest neighbours in near-linear time."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.active.strategies.base import centred_on

_DIMENSIONS, _SAMPLE = 256, 5000
_EXACT_UP_TO = 8000
_A_CELL, _CELLS_SEARCHED = 400, 4
_ROWS_AT_ONCE = 2048


def projected(features: Tensor, generator: torch.Generator) -> Tensor:
    """Centred unit vectors, on their principal axes in falling order of variance."""
    sample = features[torch.randperm(len(features), generator=generator)[:_SAMPLE]].float()
    centred = centred_on(sample)
    sample = centred(sample)
    axes = torch.linalg.eigh(sample.T @ sample).eigenvectors.flip(1)[:, :_DIMENSIONS]
    return torch.cat([F.normalize(centred(p.float()) @ axes) for p in features.split(4096)])


def nearest(
    queries: Tensor, bank: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Cosines and rows of the bank, [N, count] each, best first. An empty place has row -1.

    A large bank is cut into k-means cells, and a query searches only the cells nearest to it.
    """
    cosines, rows = torch.full([len(queries), count], -1.0), torch.full([len(queries), count], -1)
    centres = _centres(bank, generator)
    homes, visits = _cells(bank, centres, 1), _cells(queries, centres, _CELLS_SEARCHED)
    for members, visitors in zip(homes, visits, strict=True):
        for block in members.split(4 * _ROWS_AT_ONCE):
            for part in visitors.split(_ROWS_AT_ONCE):
                found = (queries[part] @ bank[block].T).topk(min(count, len(block)))
                best = torch.cat([cosines[part], found.values], 1).topk(count)
                joined = torch.cat([rows[part], block[found.indices]], 1)
                cosines[part], rows[part] = best.values, joined.gather(1, best.indices)
    return cosines, rows


def _centres(bank: Tensor, generator: torch.Generator) -> Tensor:
    if len(bank) <= _EXACT_UP_TO:
        return bank[:1]
    count = len(bank) // _A_CELL
    sample = bank[torch.randperm(len(bank), generator=generator)[: 50 * count]]
    centres = sample[:count]
    for _ in range(4):
        home = torch.cat([(part @ centres.T).argmax(1) for part in sample.split(_ROWS_AT_ONCE)])
        centres = F.normalize(centres.index_add(0, home, sample))
    return centres


def _cells(unit: Tensor, centres: Tensor, each: int) -> tuple[Tensor, ...]:
    """For each centre, the rows that have it among their `each` nearest."""
    each = min(each, len(centres))
    near = torch.cat([(p @ centres.T).topk(each).indices for p in unit.split(_ROWS_AT_ONCE)])
    sizes = near.flatten().bincount(minlength=len(centres)).tolist()
    return (near.flatten().argsort(stable=True) // each).split(sizes)
