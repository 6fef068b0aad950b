"""`auto`: herding among the familiar images, and a few picks among the unfamiliar ones.

Features cannot tell junk from a class that has no label yet. So each cluster of unfamiliar images
gets two picks, and their labels decide. A cluster that holds a class then competes with the
familiar images, and one that holds junk does not.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require
from tau_probe.core.neighbours import nearest
from .base import Candidates, Pick
from .groups import groups_of
from .herding import Herding, herd, projected

# An image with this many unfamiliar neighbours counts as unfamiliar too. One known image in 20 is
# marked unfamiliar, so 3 of 10 happens by chance about once in 100.
_NEIGHBOURS = 10
_MIN_UNFAMILIAR_NEIGHBOURS = 3
_SAMPLE = 3000  # images to search for those neighbours: a bound on time
_PICKS_PER_CLUSTER = 2
# Limits on the labels that unlabelled clusters can take, since they may all be junk.
_MIN_CLUSTER_SIZE = 8
_MAX_CLUSTER_SHARE = 0.2  # of a batch
_EXPLORING = "typical of an unfamiliar cluster: a new class, or junk"


class Auto(Herding):
    """`auto`: `herding` among the familiar images, and a share among the unfamiliar ones.

    Args:
        explore: The least share of picks for unfamiliar clusters; 0 for none at all.
        dimensions: As for `Herding`.

    Examples:
        >>> chooser = strategies.Auto()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    explore: float

    def __init__(self, explore: float = 0.05, dimensions: int = 64) -> None:
        super().__init__(dimensions)
        require(0 <= explore <= 1, f"{argument('explore')} must be between 0 and 1.")
        self.explore = explore

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        space = projected(candidates, self.dimensions, generator)
        if space.unfamiliar is None:
            return herd(space, budget, generator)
        unfamiliar = space.unfamiliar | _near_unfamiliar(space, space.unfamiliar, generator)
        wanted = ~unfamiliar.cpu()
        groups = groups_of(candidates, (~wanted).nonzero()[:, 0], generator) if self.explore else []
        for group in groups:
            wanted[group.rows] = group.known > group.junk
        wanted_rows, other_rows = wanted.nonzero()[:, 0], (~wanted).nonzero()[:, 0]
        if space.probabilities is not None:
            # The classifier's margin says nothing about an image from outside its classes, so give
            # those images a margin of zero.
            probabilities = space.probabilities.masked_fill(unfamiliar[:, None], 0)
            space = replace(space, probabilities=probabilities)
        picks: list[Pick] = []

        def take(rows: Tensor, count: int, reason: str | None = None) -> None:
            """Herd up to `count` more picks among these rows."""
            taken = torch.tensor([pick.row for pick in picks], dtype=torch.long)
            rows = rows[~torch.isin(rows, taken)]
            among = space[rows].covering(space.features[taken])
            found = herd(among, min(count, len(rows), budget - len(picks)), generator)
            picks.extend(Pick(int(rows[pick.row]), reason or pick.reason) for pick in found)

        for_clusters = math.ceil(max(self.explore, _MAX_CLUSTER_SHARE) * budget)
        for group in groups:
            if len(group.rows) >= _MIN_CLUSTER_SIZE and not (group.known or group.junk):
                take(group.rows, min(_PICKS_PER_CLUSTER, for_clusters - len(picks)), _EXPLORING)
        share = max(self.explore, space.unseen) if self.explore else 0
        to_explore = math.ceil(share * budget - 1e-9)  # 0.07 * 100 must not round up to 8.
        take(other_rows, to_explore - len(picks), _EXPLORING)
        explored = len(picks)
        take(wanted_rows, budget)
        take(other_rows, budget, _EXPLORING)  # in case the wanted rows ran out
        return picks[explored:] + picks[:explored]


def _near_unfamiliar(space: Candidates, unfamiliar: Tensor, generator: torch.Generator) -> Tensor:
    """Which rows have many unfamiliar neighbours. The fringe of a junk cluster scores low."""
    sample = space.sample(_SAMPLE, generator)
    neighbours = nearest(space.features, space.features[sample], _NEIGHBOURS).rows
    return unfamiliar[sample][neighbours].sum(1) >= _MIN_UNFAMILIAR_NEIGHBOURS
