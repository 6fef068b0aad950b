"""`auto`: herding among the familiar images, and a small share among the unfamiliar ones.

Features cannot tell junk from a class that has no label yet. So neither is shut out: a few picks go
to the densest unfamiliar clusters, and the label that comes back settles each.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tau_probe.core.errors import require
from .base import Candidates, Pick
from .herding import Herding, compacted, herd

_NEIGHBOURS, _SAMPLE = 10, 3000
_TOO_MANY = 3  # One known image in 20 is marked, so 3 of 10 neighbours are by a 1% chance.


class Auto(Herding):
    """`auto`: `herding` among the familiar images, and a share among the unfamiliar ones.

    Args:
        explore: The least share of picks for unfamiliar clusters; 0 for none at all.
        dimensions: As for `Herding`.

    Example:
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
        unfamiliar = space.unfamiliar | _among(space, space.unfamiliar, generator)
        familiar, strange = (~unfamiliar).nonzero()[:, 0], unfamiliar.nonzero()[:, 0]
        explore = self.explore and max(self.explore, space.unseen)
        share = min(math.ceil(explore * budget - 1e-9), len(strange))
        exploring = max(share, budget - len(familiar))
        main = herd(space[familiar], budget - exploring, generator)
        picks = [Pick(int(familiar[pick.row]), pick.reason) for pick in main]

        # The classifier's doubt says nothing about an image from outside its classes.
        others = replace(space[strange], probabilities=None)
        others = others.covering(space.features[[pick.row for pick in picks]])
        reason = "typical of an unfamiliar cluster: a new class, or junk"
        return picks + [
            Pick(int(strange[p.row]), reason) for p in herd(others, exploring, generator)
        ]


def _among(space: Candidates, marked: Tensor, generator: torch.Generator) -> Tensor:
    """Which rows have many marked neighbours: the fringe of a junk cluster seems familiar."""
    sample = space.sample(_SAMPLE, generator)
    others, count = space.features[sample], min(_NEIGHBOURS, len(sample))
    nearest = [(part @ others.T).topk(count).indices for part in space.features.split(2048)]
    return marked[sample][torch.cat(nearest)].sum(1) >= _TOO_MANY
