"""For a probe with no maps: which regions of an image are unlike its nearest known images."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import TauProbeError
from tau_probe.core.patches import PATCHES
from tau_probe.detect.patches.maps import Heat, peaked
from tau_probe.encode.encoder import Encoder
from .page import Card, contents


def mark_regions(encoder: Encoder, pairs: Sequence[tuple[Card, Sequence[Card]]]) -> bool:
    """Give each card the distance of each of its patches to the nearest in the known cards.

    The result is whether any card has one. That takes a backbone with a grid, and known images
    that are still where they were fitted.
    """
    cards = {c.path: c for card, known in pairs for c in (card, *known)}
    found = {card.path: content for card, content in contents(list(cards.values()))}
    usable = [
        (card, paths)
        for card, known in pairs
        if card.path in found and (paths := [c.path for c in known if c.path in found])
    ]
    if not usable or encoder.spec.graph:
        return False
    try:
        settings = encoder.spec.preprocessing
        settings = replace(settings, mode="area", multiple=encoder.backbone().patch_multiple)
        grids = {}
        for path in {path for card, paths in usable for path in (card.path, *paths)}:
            pixels = torch.tensor(settings.pixels(found[path]))[None]
            grids[path] = encoder.runner()(pixels, {PATCHES})[PATCHES][0]
    except TauProbeError:
        return False
    for card, paths in usable:
        distances = _distances(grids[card.path], torch.cat([grids[p].flatten(0, 1) for p in paths]))
        grid = peaked(distances[None], distances.max()[None])[0].numpy()
        card.heat = Heat(grid, (grid.shape[0] * 16, grid.shape[1] * 16), None)
    return True


def _distances(grid: Tensor, known: Tensor) -> Tensor:
    centre = known.mean(0)
    similarity = F.normalize(grid - centre, dim=-1) @ F.normalize(known - centre).T
    return (1 - similarity.amax(-1)).clamp(min=1e-6)
