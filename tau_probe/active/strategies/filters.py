"""What no strategy should offer: copies of a covered image, and images like known junk."""

from collections.abc import Callable

import torch
from torch import Tensor

from .base import Candidates, Pick, best_similarity, centred_on

# Shares of the candidates' spread. An encoder trained here packs distinct images far closer.
COPY_WITHIN, TRAINED_COPY_WITHIN = 0.03, 0.001
_LIKE_JUNK = 0.25  # a cosine between centred features
_SAMPLE = 10_000


def like_junk(features: Tensor, junk: Tensor, known: Tensor) -> Tensor:
    """Which rows are close to a junk image, and closer to it than to any known one."""
    if not len(junk):
        return torch.zeros(len(features), dtype=torch.bool)
    # Around the known images if there are enough: the mean of a pool of junk is itself junk.
    centred = centred_on(known if len(known) >= 10 else torch.cat([features[:_SAMPLE], known]))
    junk, known = centred(junk), centred(known)
    parts = map(centred, features.split(8192))
    return torch.cat(
        [best_similarity(p, junk) > best_similarity(p, known).clamp(min=_LIKE_JUNK) for p in parts]
    ).cpu()


def without_copies(
    choose: Callable[[Candidates, int, torch.Generator], list[Pick]],
    candidates: Candidates,
    budget: int,
    generator: torch.Generator,
    within: float,
) -> list[Pick]:
    """Choose, and choose again for each pick whose features repeat an earlier image's.

    Content hashes catch copies of a file. This catches the same picture saved another way.
    """
    if not len(candidates) or not budget:
        return []
    sample = torch.cat([candidates.features[:_SAMPLE], candidates.covered[:_SAMPLE]])
    centre = sample.mean(0)
    limit = within * (sample - centre).square().sum(1).mean().sqrt()

    def near(features: Tensor, others: Tensor) -> Tensor:
        return torch.cdist(features - centre, others - centre) <= limit

    rows = torch.arange(len(candidates))
    picks: list[Pick] = []
    while len(picks) < budget and len(rows):
        offered = choose(candidates, min(budget - len(picks), len(rows)), generator)
        places = torch.tensor([pick.row for pick in offered])
        copies = []
        for part in places.split(1024):
            features = candidates.features[part]
            repeated = near(features, candidates.covered).any(1)
            copies.append(repeated | near(features, features).tril(-1).any(1))
            candidates = candidates.covering(features[~copies[-1]])
        is_copy = torch.cat(copies).cpu()
        picks += [
            Pick(int(rows[pick.row]), pick.reason)
            for pick, copy in zip(offered, is_copy.tolist(), strict=True)
            if not copy
        ]
        if is_copy.any():
            repeats = candidates.features[places[is_copy]]
            parts = candidates.features.split(4096)
            spent = torch.cat([near(part, repeats).any(1) for part in parts]).cpu()
            spent[places] = True
            rows, candidates = rows[~spent], candidates[~spent]
    return picks
