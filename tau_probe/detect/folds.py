"""Splitting known images so that a held-out one is as new to the fit as a future image is."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from .batches import FittingSet

_MANY_IMAGES = 20_000
_HELD_OUT_OF_MANY = 3000
_NEAR_DUPLICATE = 0.1  # of the mean squared distance between two images of the class
_ROWS_AT_ONCE = 8192


def folds(known: FittingSet, fair: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the rows to fit on and the rows to hold out. Every fit keeps every class.

    Near-duplicates of a held-out image are left out of its fit, or they would make it look more
    familiar than a new image. Of very many images one sample is held out, `fair` ones first.
    """
    shuffled = torch.randperm(len(known), generator=known.generator())
    if len(known) > _MANY_IMAGES:
        groups = [shuffled[(~fair[shuffled]).byte().argsort(stable=True)][:_HELD_OUT_OF_MANY]]
    else:
        by_class = shuffled[known.targets[shuffled].argsort(stable=True)]
        count = 10 if len(known) < 200 else 5
        groups = [by_class[start::count] for start in range(min(count, len(known)))]
    for held in groups:
        fitted = torch.ones(len(known), dtype=torch.bool)
        possible = []
        for label in known.targets[held].unique():
            members = (known.targets == label).nonzero()[:, 0]
            own = held[known.targets[held] == label]
            apart = ~(_near(known.features, members, own) | torch.isin(members, own))
            if apart.any():
                fitted[members] = apart
                possible.append(own)
        if possible:
            yield fitted.nonzero()[:, 0], torch.cat(possible)


def _near(features: Tensor, members: Tensor, held: Tensor) -> Tensor:
    parts = members.split(_ROWS_AT_ONCE)
    mean = torch.stack([F.normalize(features[part]).sum(0) for part in parts]).sum(0) / len(members)
    limit = _NEAR_DUPLICATE * 2 * (1 - mean.square().sum())
    targets = F.normalize(features[held])
    distances = [2 - 2 * F.normalize(features[part]) @ targets.T for part in parts]
    # With few dimensions everything has close neighbours. Those are not copies: keep them.
    near = torch.cat([(distance <= limit).any(1) for distance in distances])
    crowded = (near.sum() - len(held)) > (len(members) - len(held)) * 0.9
    return torch.zeros_like(near) if crowded else near
