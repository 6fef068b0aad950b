"""The audit's near-duplicates. Features propose pairs, and pixels decide where they can be read:
first those of miniatures, and then those of close-ups.

The thresholds were chosen on the image sets of docs/benchmarks/audit.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tau_probe.core import progress
from tau_probe.core.duplicates import NeighbourGraph
from tau_probe.core.ranks import rank_within
from .backgrounds import foreground_candidates
from .close_ups import agree
from .image_files import ImageFiles, Miniatures
from .pictures import coarse_layouts, mismatch

_CANDIDATES = 3  # for each image, by its features and again by its coarse layout
# Neighbours of these ranks stand for images that are merely similar. A duplicate must be far closer
# than they are, because one camera can give every image nearly the same pixels.
_TYPICAL_RANKS = [6, 10, 14]

# Without pixels, a pair must be within this share of the distance to a typical neighbour.
_FEATURE_THRESHOLD = 0.3
_MAX_MISMATCH = 0.2  # of miniatures whose close-ups are worth comparing
_CLOSE_UPS = 2  # for each image, by its miniature and again by its features: a bound on time
# A tiny image has no more to show in a close-up. Its mismatch must be small, and within this share
# of that of typical neighbours.
_MAX_TINY_MISMATCH = 0.08
_PIXEL_THRESHOLD = 0.25
# In a long burst the typical neighbours are duplicates too, so no pair stands out. These cosine
# distances between features then decide.
_CLOSE_WITHOUT_PIXELS = 0.02
_CLOSE_IF_PIXELS_MATCH = 0.1
_IDENTICAL = 1e-4  # whatever the miniatures say: blank images have no detail to match

_PAIRS_AT_ONCE = 256  # a bound on memory


@dataclass(frozen=True)
class Descriptors:
    """What is compared of N images."""

    projected: Tensor  # [N, D]: unit features on their principal axes, the strongest first
    miniatures: Miniatures
    files: ImageFiles


class _Compared(NamedTuple):
    """Pairs [P, 2] of readable images, and what `pictures.mismatch` gives for them."""

    pairs: Tensor
    mismatches: Tensor
    warps: Tensor

    def where(self, chosen: Tensor) -> "_Compared":
        return _Compared(*(column[chosen] for column in self))


def duplicate_pairs(
    images: Descriptors, rows: Tensor, among: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The pairs [P, 2] of one of `rows` and one of `among` that show the same picture, and each
    pair's similarity, which is at most 1.
    """
    miniatures = images.miniatures
    graph = NeighbourGraph(images.projected, rows, among, _TYPICAL_RANKS[-1] + 1, generator)
    by_features = graph.candidates(_CANDIDATES)
    pairs = torch.cat([by_features, _layout_candidates(miniatures, rows, among, generator)])
    pairs = pairs[_distinct(pairs)]
    readable = miniatures.readable[pairs].all(1)

    unread = pairs[~readable]
    distance = graph.distances(unread)
    limit = graph.limits(unread, _FEATURE_THRESHOLD, _TYPICAL_RANKS[0])
    is_close = distance < limit.clamp(min=_CLOSE_WITHOUT_PIXELS)

    near = _compared(miniatures, pairs[readable])
    alike = near.pairs[_look_alike(miniatures, near)]
    far = _compared(
        miniatures, foreground_candidates(miniatures.grey, alike, rows, among, generator)
    )
    near = near.where(_worth_a_close_up(miniatures, graph, near))
    far = far.where(_look_alike(miniatures, far))
    both = _Compared(*map(torch.cat, zip(near, far, strict=True)))
    both = both.where(_distinct(both.pairs))
    same = both.where(_close_ups_agree(images.files, both.pairs, both.warps))

    similarity = torch.cat([1 - distance[is_close], 1 - same.mismatches.clamp(0, 1)])
    return torch.cat([unread[is_close], same.pairs]), similarity


def _layout_candidates(
    miniatures: Miniatures, rows: Tensor, among: Tensor, generator: torch.Generator
) -> Tensor:
    rows, among = rows[miniatures.readable[rows]], among[miniatures.readable[among]]
    if not (len(rows) and len(among)):
        return torch.empty(0, 2, dtype=torch.long)
    layouts = coarse_layouts(miniatures.grey)
    return NeighbourGraph(layouts, rows, among, _CANDIDATES + 1, generator).candidates(_CANDIDATES)


def _distinct(pairs: Tensor) -> Tensor:
    """The index of each pair's first occurrence, whichever way round it came."""
    keys = (pairs.amin(1) << 32) + pairs.amax(1)
    return torch.from_numpy(np.unique(keys.numpy(), return_index=True)[1])


def _look_alike(miniatures: Miniatures, compared: _Compared) -> Tensor:
    """Which pairs match roughly, and have more to show in a close-up."""
    return miniatures.detailed[compared.pairs].all(1) & (compared.mismatches < _MAX_MISMATCH)


def _worth_a_close_up(miniatures: Miniatures, graph: NeighbourGraph, compared: _Compared) -> Tensor:
    pairs, mismatches, _ = compared
    distance, matching = graph.distances(pairs), _look_alike(miniatures, compared)
    tiny = ~miniatures.detailed[pairs].all(1) & (mismatches < _MAX_TINY_MISMATCH)
    typical = _typical_mismatch(miniatures, graph, pairs[tiny, 0])
    stands_out = mismatches[tiny] < _PIXEL_THRESHOLD * typical
    matching[tiny] = stands_out | (distance[tiny] < _CLOSE_IF_PIXELS_MATCH)
    matching |= distance < _IDENTICAL
    is_among_best = torch.zeros_like(matching)
    for unlikeness in (mismatches, distance):
        best_first = unlikeness.argsort(stable=True)
        best_first = best_first[matching[best_first]]
        ranks = rank_within(pairs[best_first].flatten()).view(-1, 2)
        is_among_best[best_first] |= ranks.amin(1) < _CLOSE_UPS
    return is_among_best


def _close_ups_agree(files: ImageFiles, pairs: Tensor, warps: Tensor) -> Tensor:
    agreed = torch.zeros(len(pairs), dtype=torch.bool)
    with (
        files.close_ups(pairs.unique().tolist()) as picture,
        progress.task("Comparing look-alikes", len(pairs), "pairs") as advance,
    ):
        for place, rows in enumerate(pairs.tolist()):
            first, second = map(picture, rows)
            if first is not None and second is not None:
                agreed[place] = agree(first, second, warps[place])
            advance(1)
    return agreed


def _typical_mismatch(miniatures: Miniatures, graph: NeighbourGraph, rows: Tensor) -> Tensor:
    """Each row's median mismatch with its typical neighbours. A missing one counts as 1."""
    distinct, places = rows.unique(return_inverse=True)
    others = graph.neighbours[distinct][:, _TYPICAL_RANKS]
    pairs = torch.stack([distinct.repeat_interleave(len(_TYPICAL_RANKS)), others.flatten()], 1)
    missing = (others < 0) | ~miniatures.readable[others]
    mismatches = _compared(miniatures, pairs).mismatches.view_as(others).masked_fill(missing, 1)
    return mismatches.median(1).values[places]


def _compared(miniatures: Miniatures, pairs: Tensor) -> _Compared:
    found, warps = torch.empty(len(pairs)), torch.empty(len(pairs), 4)
    with progress.task("Comparing pictures", len(pairs), "pairs") as advance:
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            block = slice(start, start + _PAIRS_AT_ONCE)
            first, second = pairs[block].T
            found[block], warps[block] = mismatch(miniatures.grey[first], miniatures.grey[second])
            advance(len(first))
    return _Compared(pairs, found, warps)
