"""`auto`: herding among the familiar images, and questions about the unfamiliar ones.

Features cannot tell junk from a class that has no label yet. So neither is shut out: each group of
unfamiliar images gets two picks, and the labels that come back settle it. A group that holds a
class then competes with the familiar images, and one that holds junk does not.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tau_probe.core.errors import require
from .base import Candidates, Pick
from .groups import groups_of
from .herding import Herding, compacted, herd

_NEIGHBOURS, _SAMPLE = 10, 3000
_TOO_MANY = 3  # One known image in 20 is marked, so 3 of 10 neighbours are by a 1% chance.
_QUESTIONS, _SMALLEST_GROUP = 2, 8
_MOST_QUESTIONS = 0.2  # of a batch
_ASKING = "typical of an unfamiliar cluster: a new class, or junk"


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
        require(0 <= explore <= 1, "The share to explore lies between 0 and 1.")
        self.explore = explore

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        space = compacted(candidates, self.dimensions, generator)
        if space.unfamiliar is None:
            return herd(space, budget, generator)
        marked = space.unfamiliar | _among(space, space.unfamiliar, generator)
        strange = marked.cpu()
        groups = groups_of(candidates, strange.nonzero()[:, 0], generator) if self.explore else []
        wanted, picks = ~strange, list[Pick]()
        for group in groups:
            wanted[group.rows] = group.known > group.junk
        if space.probabilities is not None:
            # The classifier's doubt says nothing about an image from outside its classes.
            level = space.probabilities.masked_fill(marked[:, None], 0)
            space = replace(space, probabilities=level)

        def take(rows: Tensor, count: int, reason: str | None = None) -> None:
            taken = torch.tensor([pick.row for pick in picks], dtype=torch.long)
            rows = rows[~torch.isin(rows, taken)]
            among = space[rows].covering(space.features[taken])
            found = herd(among, min(count, len(rows), budget - len(picks)), generator)
            picks.extend(Pick(int(rows[pick.row]), reason or pick.reason) for pick in found)

        most = math.ceil(max(self.explore, _MOST_QUESTIONS) * budget)
        for group in groups:
            if len(group.rows) >= _SMALLEST_GROUP and not (group.known or group.junk):
                take(group.rows, min(_QUESTIONS, most - len(picks)), _ASKING)
        explore = self.explore and max(self.explore, space.unseen)
        take((~wanted).nonzero()[:, 0], math.ceil(explore * budget - 1e-9) - len(picks), _ASKING)
        asked = len(picks)
        take(wanted.nonzero()[:, 0], budget)
        take((~wanted).nonzero()[:, 0], budget, _ASKING)
        return picks[asked:] + picks[:asked]


def _among(space: Candidates, marked: Tensor, generator: torch.Generator) -> Tensor:
    """Which rows have many marked neighbours: the fringe of a junk cluster seems familiar."""
    sample = space.sample(_SAMPLE, generator)
    others, count = space.features[sample], min(_NEIGHBOURS, len(sample))
    nearest = [(part @ others.T).topk(count).indices for part in space.features.split(2048)]
    return marked[sample][torch.cat(nearest)].sum(1) >= _TOO_MANY
