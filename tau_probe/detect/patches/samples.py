"""Bounded samples of the known images' patches."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.errors import require
from tau_probe.core.patches import PATCHES, Patches, needs_images_message
from tau_probe.detect.batches import Batch, FittingSet

# More picks a round are quicker, and stray further from the exact farthest-first order.
_PICKS_PER_ROUND = 32
_CANDIDATES_PER_ROUND = 256


def patches_in(batch: Batch) -> Patches:
    require(PATCHES in batch, needs_images_message())
    return Patches.of(batch[PATCHES])


def with_patches(
    known: FittingSet, folds: Iterable[tuple[Tensor, Tensor]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The folds, holding out only the images whose patches were kept."""
    present = patches_in(known).present if PATCHES in known else torch.ones(len(known)).bool()
    for fitted, held in folds:
        if present[fitted].any() and present[held].any():
            yield fitted, held[present[held]]


def sample_patches(
    known: FittingSet, limit: int, transform: Callable[[Tensor], Tensor] = lambda grid: grid
) -> Tensor:
    """At most `limit` rows [M, C], equally many from each image's transformed grid."""
    patches, generator = patches_in(known), known.generator()
    rows = patches.present.nonzero()[:, 0].tolist()
    require(rows, "None of these images has its patches.")
    share, filled = max(1, limit // len(rows)), 0
    sample = torch.empty(share * len(rows), patches.width, dtype=torch.half, device=known.device)
    for row in rows:
        flat = transform(patches.grid(row)).flatten(0, -2)
        chosen = flat[torch.randperm(len(flat), generator=generator)[:share]]
        sample[filled : filled + len(chosen)] = chosen
        filled += len(chosen)
    return sample[:filled]


def farthest_first(points: Tensor, count: int) -> Tensor:
    """A greedy coreset: up to `count` rows of `points`, each far from those before it.

    A round picks several among the farthest points, and then one matrix product updates every
    distance. That is many times quicker than a pass over all points for each pick.
    """
    lengths = points.square().sum(1)
    distances = torch.full_like(lengths, torch.inf)
    chosen, new = [0], torch.tensor([0])
    while len(chosen) < min(count, len(points)):
        to_new = torch.addmm(lengths[new, None], points[new], points.T, alpha=-2).amin(0)
        distances = torch.minimum(distances, to_new + lengths)
        distances[new] = -torch.inf
        waiting = len(points) - len(chosen)
        far, candidates = distances.topk(min(_CANDIDATES_PER_ROUND, waiting))
        between = torch.cdist(points[candidates], points[candidates]).square().cpu().numpy()
        left, picks = far.cpu().numpy(), []
        for _ in range(min(_PICKS_PER_ROUND, count - len(chosen), waiting)):
            picks.append(int(left.argmax()))
            left = np.minimum(left, between[picks[-1]])
            left[picks[-1]] = -np.inf
        new = candidates[picks]
        chosen += new.tolist()
    return torch.tensor(chosen)
