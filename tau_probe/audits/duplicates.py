"""Finding near-copies. Features propose pairs, and the pixels decide where they can be read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tau_probe.core import progress
from .neighbours import nearest
from .pictures import mismatch, sketches

_PROPOSED = 3  # for each image, by its features and again by its coarse layout
_ORDINARY = [6, 10, 14]  # the ranks of the neighbours that show what merely alike means there
_SAME_PIXELS = 0.03
# One camera may give every image nearly the same pixels, so a copy must also stand out.
_PIXELS_STAND_OUT, _FEATURES_STAND_OUT = 0.25, 0.3
_CLOSE_FEATURES, _SAME_FEATURES = (
    0.1,
    0.02,
)  # cosine distances, for a burst in which none stands out
_SAME_TINT = 8  # of 255
_PAIRS_AT_ONCE = 256


@dataclass(frozen=True)
class Views:
    space: Tensor  # [N, D] from `projected`
    pictures: Tensor  # uint8 [N, SIDE, SIDE]
    tints: Tensor  # [N, 2]: their mean chroma
    readable: Tensor  # [N]: which pictures are filled in


@dataclass(frozen=True)
class Pairs:
    first: Tensor
    second: Tensor
    likeness: Tensor  # up to 1


def near_copies(views: Views, rows: Tensor, among: Tensor, generator: torch.Generator) -> Pairs:
    """The pairs of one of `rows` and one of `among` that show the same picture."""
    space = views.space
    cosines, found = nearest(space[rows], space[among], _ORDINARY[-1] + 1, generator)
    first, second = _proposals(views, rows, among, found, generator)
    distance = (1 - _dots(space, first, second)).clamp(min=0)

    usual, ordinary = torch.zeros(len(space)), torch.full([len(space), len(_ORDINARY)], -1)
    usual[rows] = (1 - cosines[:, _ORDINARY[0]]) * (found[:, _ORDINARY[0]] >= 0)
    ordinary[rows] = torch.where(found >= 0, among[found], -1)[:, _ORDINARY]
    is_copy = distance < (_FEATURES_STAND_OUT * usual[first]).clamp(min=_SAME_FEATURES)
    likeness = 1 - distance

    seen = (views.readable[first] & views.readable[second]).nonzero()[:, 0]
    differing = _mismatches(views, first[seen], second[seen])
    is_copy[seen], likeness[seen] = distance[seen] < 1e-4, 1 - differing.clamp(0, 1)
    seen, differing = seen[differing < _SAME_PIXELS], differing[differing < _SAME_PIXELS]
    starts, place = first[seen].unique(return_inverse=True)
    others = ordinary[starts]
    alike = _mismatches(views, starts.repeat_interleave(len(_ORDINARY)), others.flatten())
    alike = alike.view_as(others).masked_fill((others < 0) | ~views.readable[others], 1)
    stands_out = differing < _PIXELS_STAND_OUT * alike.median(1).values[place]
    is_copy[seen] = stands_out | (distance[seen] < _CLOSE_FEATURES)
    is_copy[seen] &= _same_colours(views, first[seen], second[seen])
    return Pairs(first[is_copy], second[is_copy], likeness[is_copy])


def group_leaders(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row, the earliest row that a chain of pairs joins it to."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    group = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(group, return_index=True)[1][group]


def _proposals(
    views: Views, rows: Tensor, among: Tensor, found: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    searches = [(rows, among, found[:, : _PROPOSED + 1])]
    rows, among = rows[views.readable[rows]], among[views.readable[among]]
    if len(rows) and len(among):
        ours, theirs = (sketches(views.pictures[each]) for each in (rows, among))
        searches.append((rows, among, nearest(ours, theirs, _PROPOSED + 1, generator)[1]))
    pairs = torch.cat(
        [
            torch.stack([starts[:, None].expand_as(places), ends[places]], 2)[places >= 0]
            for starts, ends, places in searches
        ]
    )
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    keys = pairs.amin(1) * len(views.space) + pairs.amax(1)
    first, second = pairs[np.unique(keys.numpy(), return_index=True)[1]].T
    return first, second


def _dots(space: Tensor, first: Tensor, second: Tensor) -> Tensor:
    parts = zip(first.split(8192), second.split(8192), strict=True)
    return torch.cat([(space[a] * space[b]).sum(1) for a, b in parts])


def _mismatches(views: Views, first: Tensor, second: Tensor) -> Tensor:
    found = torch.empty(len(first))
    with progress.task("Comparing pictures", len(first), "pairs") as advance:
        for start in range(0, len(first), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            found[part] = mismatch(views.pictures[first[part]], views.pictures[second[part]])
            advance(len(found[part]))
    return found


def _same_colours(views: Views, first: Tensor, second: Tensor) -> Tensor:
    """A red part is no copy of the same part in green, though their detail is the same."""
    return (views.tints[first] - views.tints[second]).abs().amax(1) < _SAME_TINT
