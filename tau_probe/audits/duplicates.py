"""The audit's near-duplicates. Features propose pairs, and pixels decide where they can be read.

The thresholds were chosen on the image sets of docs/benchmarks/audit.md.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tau_probe.core import progress
from tau_probe.core.duplicates import NeighbourGraph
from .pictures import coarse_layouts, mismatch

_CANDIDATES = 3  # for each image, by its features and again by its coarse layout
# Neighbours of these ranks stand for images that are merely similar. A duplicate must be far closer
# than they are, because one camera can give every image nearly the same pixels.
_TYPICAL_RANKS = [6, 10, 14]

# Without pixels, a pair must be within this share of the distance to a typical neighbour.
_FEATURE_THRESHOLD = 0.3
# With pixels, their mismatch must be small, and within this share of that of typical neighbours.
_MAX_MISMATCH = 0.03
_PIXEL_THRESHOLD = 0.25
_MAX_CHROMA_DIFFERENCE = 8  # of 255
# In a long burst the typical neighbours are duplicates too, so no pair stands out. These cosine
# distances between features then decide.
_CLOSE_WITHOUT_PIXELS = 0.02
_CLOSE_IF_PIXELS_MATCH = 0.1
_IDENTICAL = 1e-4  # whatever the pixels say: blank images have no detail to match

_PAIRS_AT_ONCE = 256  # a bound on memory


@dataclass(frozen=True)
class Descriptors:
    """What is compared of N images."""

    projected: Tensor  # [N, D]: unit features on their principal axes, the strongest first
    pictures: Tensor  # uint8 [N, SIDE, SIDE], in grey
    chroma: Tensor  # [N, 2]: each picture's mean Cb and Cr
    readable: Tensor  # [N]: which pictures are filled in


def duplicate_pairs(
    images: Descriptors, rows: Tensor, among: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The pairs [P, 2] of one of `rows` and one of `among` that show the same picture, and each
    pair's similarity, which is at most 1.
    """
    graph = NeighbourGraph(images.projected, rows, among, _TYPICAL_RANKS[-1] + 1, generator)
    by_features = graph.candidates(_CANDIDATES)
    by_layout = _layout_candidates(images, rows, among, generator)
    pairs = _distinct(torch.cat([by_features, by_layout]), len(images.projected))

    distance = graph.distances(pairs)
    limit = graph.limits(pairs, _FEATURE_THRESHOLD, _TYPICAL_RANKS[0])
    is_duplicate = distance < limit.clamp(min=_CLOSE_WITHOUT_PIXELS)
    similarity = 1 - distance

    readable = images.readable[pairs].all(1)
    mismatches = _mismatches(images, pairs[readable])
    similarity[readable] = 1 - mismatches.clamp(0, 1)
    is_duplicate[readable] = _pixel_check(
        images, graph, pairs[readable], mismatches, distance[readable]
    )
    return pairs[is_duplicate], similarity[is_duplicate]


def _layout_candidates(
    images: Descriptors, rows: Tensor, among: Tensor, generator: torch.Generator
) -> Tensor:
    rows, among = rows[images.readable[rows]], among[images.readable[among]]
    if not (len(rows) and len(among)):
        return torch.empty(0, 2, dtype=torch.long)
    layouts = coarse_layouts(images.pictures)
    return NeighbourGraph(layouts, rows, among, _CANDIDATES + 1, generator).candidates(_CANDIDATES)


def _distinct(pairs: Tensor, count: int) -> Tensor:
    """Each pair once, whichever way round it came first."""
    keys = pairs.amin(1) * count + pairs.amax(1)
    return pairs[np.unique(keys.numpy(), return_index=True)[1]]


def _pixel_check(
    images: Descriptors, graph: NeighbourGraph, pairs: Tensor, mismatches: Tensor, distance: Tensor
) -> Tensor:
    """Which pairs of readable images are duplicates."""
    is_duplicate = distance < _IDENTICAL
    matching = mismatches < _MAX_MISMATCH
    first, second = pairs[matching].T
    typical = _typical_mismatch(images, graph, first)
    stands_out = mismatches[matching] < _PIXEL_THRESHOLD * typical
    is_close = distance[matching] < _CLOSE_IF_PIXELS_MATCH
    # A red part is no duplicate of the same part in green, though their detail is the same.
    chroma_difference = (images.chroma[first] - images.chroma[second]).abs().amax(1)
    is_duplicate[matching] = (stands_out | is_close) & (chroma_difference < _MAX_CHROMA_DIFFERENCE)
    return is_duplicate


def _typical_mismatch(images: Descriptors, graph: NeighbourGraph, rows: Tensor) -> Tensor:
    """Each row's median mismatch with its typical neighbours. A missing one counts as 1."""
    distinct, places = rows.unique(return_inverse=True)
    others = graph.neighbours[distinct][:, _TYPICAL_RANKS]
    pairs = torch.stack([distinct.repeat_interleave(len(_TYPICAL_RANKS)), others.flatten()], 1)
    missing = (others < 0) | ~images.readable[others]
    mismatches = _mismatches(images, pairs).view_as(others).masked_fill(missing, 1)
    return mismatches.median(1).values[places]


def _mismatches(images: Descriptors, pairs: Tensor) -> Tensor:
    found = torch.empty(len(pairs))
    with progress.task("Comparing pictures", len(pairs), "pairs") as advance:
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            block = slice(start, start + _PAIRS_AT_ONCE)
            first, second = pairs[block].T
            found[block] = mismatch(images.pictures[first], images.pictures[second])
            advance(len(first))
    return found
