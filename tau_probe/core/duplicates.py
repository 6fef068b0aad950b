"""Near-duplicates, found from features: frames of one scene, or one picture saved twice.

Two images are near-duplicates when the squared distance between their features is within
`threshold` times a typical squared distance. Callers differ in what is typical:

- a fit compares with the mean within a class (`near_duplicate_groups`, `duplicates_of_known`);
- selection has no classes, and compares with the mean over the pool (`DuplicateFinder`);
- an audit compares with the distance to each image's own neighbours (`NeighbourGraph`).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .approximate_neighbours import approximate_nearest
from .clusters import connected_components
from .neighbours import nearest_distance, product_blocks
from .ranks import rows_by_group

# The threshold for fitting. It is loose, because frames of one scene must share a fold even if
# they are visibly different.
SAME_SCENE = 0.1

MIN_WIDTH = 12  # In fewer dimensions, every image has a close neighbour by chance.
# A group with more than this share of the images is taken for a mode of the data, as holding it out
# whole would leave the fit without that mode. It is searched again with a tighter limit.
MAX_GROUP_SHARE = 0.06
_ALWAYS_A_GROUP = 3  # images; that share of a small set would not allow even a pair
_MAX_SEARCHES = 3
# Bounds on time. Up to 20,000 images, all pairs are compared. Beyond that, each image is compared
# with evenly spaced reference images.
_MAX_PAIRS = 20_000**2
_MIN_REFERENCES = 2000
# A ratio test, on squared distances: a duplicate is far closer to its own group than to the next.
_MAX_RATIO_TO_NEXT_GROUP = 0.2
_ROWS_AT_ONCE = 8192  # a bound on memory


class DuplicateGroups(NamedTuple):
    first_rows: Tensor  # for each row, the first row of its group
    oversized: list[int]  # the sizes of groups that were as tight, but too large to count as one


def near_duplicate_groups(
    features: Tensor, targets: Tensor, threshold: float = SAME_SCENE
) -> DuplicateGroups:
    """Group the rows of each class that chains of near-duplicates join."""
    first_rows = torch.arange(len(features))
    oversized: list[int] = []
    if features.shape[1] < MIN_WIDTH:
        return DuplicateGroups(first_rows, oversized)
    classes = rows_by_group(targets)
    largest = max(_ALWAYS_A_GROUP, MAX_GROUP_SHARE * len(features))
    references = max(_MAX_PAIRS // max(len(features), 1), _MIN_REFERENCES)
    first_limit = threshold * mean_squared_distance(features, classes)
    pending = [(rows, first_limit, 1) for rows in classes if len(rows) > 1]
    while pending:
        rows, limit, search = pending.pop()
        for group in _linked_groups(features, rows, limit, references):
            if len(group) <= largest:
                first_rows[group] = group.min()
            elif search < _MAX_SEARCHES:
                spread = mean_squared_distance(features, [group])
                if search == 1 and spread < first_limit:
                    oversized.append(len(group))
                pending.append((group, threshold * min(spread, limit), search + 1))
    return DuplicateGroups(first_rows, oversized)


def duplicates_of_known(
    queries: Tensor, known: Tensor, targets: Tensor, threshold: float = SAME_SCENE
) -> Tensor:
    """Which queries are near-duplicates of one group of known rows, and far from the others."""
    is_duplicate = torch.zeros(len(queries), dtype=torch.bool)
    groups = near_duplicate_groups(known, targets, threshold).first_rows
    if known.shape[1] < MIN_WIDTH or len(groups.unique()) < 2:
        return is_duplicate
    limit = threshold * mean_squared_distance(known, rows_by_group(targets))
    for block, cosines in product_blocks(queries, F.normalize(known), F.normalize):
        distances = 2 - 2 * cosines
        to_nearest, nearest_row = distances.min(1)
        same_group = groups[nearest_row, None] == groups
        to_next_group = distances.masked_fill(same_group, torch.inf).amin(1)
        stands_out = to_nearest < _MAX_RATIO_TO_NEXT_GROUP * to_next_group
        is_duplicate[block] = (to_nearest <= limit) & stands_out
    return is_duplicate


def mean_squared_distance(features: Tensor, sets: list[Tensor]) -> float:
    """The mean squared distance between two unit features of the same set of rows."""
    scatter = 0.0
    for rows in sets:
        sums = [F.normalize(features[part]).double().sum(0) for part in rows.split(_ROWS_AT_ONCE)]
        total = torch.stack(sums).sum(0)
        scatter += len(rows) - float(total.square().sum()) / len(rows)
    count = sum(len(rows) for rows in sets)
    return 2 * scatter / max(count, 1)


def _linked_groups(features: Tensor, rows: Tensor, limit: float, references: int) -> list[Tensor]:
    """The groups of two or more `rows` that are joined by squared distances within `limit`."""
    own = torch.arange(len(rows))
    chosen = torch.linspace(0, len(rows) - 1, min(len(rows), references)).round().long()
    bank = F.normalize(features[rows[chosen]])
    # Each row is linked only to its first and last near reference. That joins nearly everything
    # that all the links would, in memory that is linear in the rows.
    linked = torch.empty(len(rows), 2, dtype=torch.long)
    for block, cosines in product_blocks(rows, bank, lambda part: F.normalize(features[part])):
        near = cosines >= 1 - limit / 2
        first = near.byte().argmax(1)
        last = len(bank) - 1 - near.flip(1).byte().argmax(1)
        found = chosen[torch.stack([first, last], 1).cpu()]
        linked[block] = torch.where(near.any(1, keepdim=True).cpu(), found, own[block, None])
    edges = torch.stack([own.repeat_interleave(2), linked.flatten()], 1)
    groups = rows_by_group(connected_components(len(rows), edges))
    return [rows[group] for group in groups if len(group) > 1]


class DuplicateFinder:
    """Tests features as they are, against the mean squared distance within `sample`."""

    def __init__(self, sample: Tensor, threshold: float) -> None:
        self._centre = sample.mean(0)
        usual = 2 * self._centred(sample).square().sum(1).mean()
        self._radius = (threshold * usual).sqrt()

    def found_in(self, queries: Tensor, bank: Tensor) -> Tensor:
        """Which queries have a near-duplicate in the bank."""
        return nearest_distance(queries, self._centred(bank), self._centred) <= self._radius

    def repeated(self, features: Tensor) -> Tensor:
        """Which rows are near-duplicates of an earlier row. It holds an N x N matrix."""
        centred = self._centred(features)
        return (torch.cdist(centred, centred) <= self._radius).tril(-1).any(1)

    def _centred(self, features: Tensor) -> Tensor:
        """Distances are computed from dot products, which lose precision far from the origin."""
        return features - self._centre


class NeighbourGraph:
    """For each of `rows`, its `count` nearest among the rows `among` of the unit vectors [N, D].

    A row that is in both is its own neighbour of rank 0. Pairs are [P, 2], and start at one of
    `rows`.

    Attributes:
        neighbours: [N, count], the nearest first, and -1 where there is none.
    """

    def __init__(
        self, unit: Tensor, rows: Tensor, among: Tensor, count: int, generator: torch.Generator
    ) -> None:
        found = approximate_nearest(unit[rows], unit[among], count, generator)
        exists = found.rows >= 0
        self._unit, self._rows = unit, rows
        self.neighbours = torch.full([len(unit), count], -1)
        self.neighbours[rows] = torch.where(exists, among[found.rows], -1)
        self._distances = torch.zeros(len(unit), count)
        self._distances[rows] = torch.where(exists, 1 - found.similarity, 0)

    def candidates(self, count: int) -> Tensor:
        """The pairs of each row with its neighbours up to rank `count`, other than itself."""
        second = self.neighbours[self._rows, : count + 1]
        first = self._rows[:, None].expand_as(second)
        return torch.stack([first, second], 2)[(second >= 0) & (second != first)]

    def distances(self, pairs: Tensor) -> Tensor:
        """Each pair's cosine distance, which is half its squared distance."""
        cosines = [
            (self._unit[part[:, 0]] * self._unit[part[:, 1]]).sum(1)
            for part in pairs.split(_ROWS_AT_ONCE)
        ]
        return (1 - torch.cat(cosines)).clamp(min=0)

    def limits(self, pairs: Tensor, threshold: float, typical_rank: int) -> Tensor:
        """The cosine distance within which each pair is a near-duplicate: `threshold` times that
        from its first row to the neighbour of `typical_rank`, or 0 if there is no such neighbour.
        """
        return threshold * self._distances[pairs[:, 0], typical_rank]
