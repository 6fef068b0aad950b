"""`auto`: herding among the familiar images, and a small share among the unfamiliar ones.

Features cannot tell junk from a class that has no label yet. So neither is shut out: a few picks go
to the densest unfamiliar clusters, and the label that comes back settles each.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .base import Candidates, Pick
from .herding import compacted, herd

_NEIGHBOURS, _SAMPLE = 10, 3000
_TOO_MANY = 3  # One known image in 20 is marked, so 3 of 10 neighbours are by a 1% chance.


def auto(candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
    space = compacted(candidates, generator)
    if space.unfamiliar is None:
        return herd(space, budget, generator)
    unfamiliar = space.unfamiliar | _among(space, space.unfamiliar, generator)
    familiar, strange = (~unfamiliar).nonzero()[:, 0], unfamiliar.nonzero()[:, 0]
    share = min(math.ceil(space.explore * budget - 1e-9), len(strange))
    exploring = max(share, budget - len(familiar))
    main = herd(space[familiar], budget - exploring, generator)
    picks = [Pick(int(familiar[pick.row]), pick.reason) for pick in main]

    # The classifier's doubt says nothing about an image from outside its classes.
    others = replace(space[strange], probabilities=None)
    others = others.covering(space.features[[pick.row for pick in picks]])
    reason = "typical of an unfamiliar cluster: a new class, or junk"
    return picks + [Pick(int(strange[p.row]), reason) for p in herd(others, exploring, generator)]


def _among(space: Candidates, marked: Tensor, generator: torch.Generator) -> Tensor:
    """Which rows have many marked neighbours: the fringe of a junk cluster seems familiar."""
    sample = space.sample(_SAMPLE, generator)
    others, count = space.features[sample], min(_NEIGHBOURS, len(sample))
    nearest = [(part @ others.T).topk(count).indices for part in space.features.split(2048)]
    return marked[sample][torch.cat(nearest)].sum(1) >= _TOO_MANY
