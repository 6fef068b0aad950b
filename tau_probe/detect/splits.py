"""Splitting known images so that a held-out one is as new to the fit as a future image is."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tau_probe.core.errors import warn
from tau_probe.core.patches import PATCHES
from .batches import FittingSet
from .duplicates import scenes

_MANY_IMAGES = 20_000
_HELD_OUT_OF_MANY = 3000
_FEW_GROUPS = 200


def grouped(known: FittingSet, names: list[str]) -> tuple[Tensor, Tensor]:
    """Each row's group, and which rows are distinct enough to calibrate.

    A named group holds distinct images. Of the near-copies found among the other rows, one counts.
    """
    groups = torch.arange(len(known))
    unnamed = torch.tensor([not name for name in names]).nonzero()[:, 0]
    features = known.features if len(unnamed) == len(known) else known.features[unnamed]
    scene, kinds = scenes(features, known.targets[unnamed])
    groups[unnamed] = unnamed[scene]
    if sum(kinds) > len(known) / 2:
        warn(
            f"Most images are near-copies of just {len(kinds)} pictures, which are taken for kinds "
            "of image: any other will be flagged. If they are frames of a few scenes, add scenes, "
            "or name them in a `group` column."
        )
    distinct, first = groups == torch.arange(len(known)), dict[str, int]()
    named = [(row, first.setdefault(name, row)) for row, name in enumerate(names) if name]
    if named:
        rows, leaders = torch.tensor(named).T
        groups[rows] = leaders
    return groups, distinct


def folds(
    known: FittingSet, fair: Tensor, groups: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the rows to fit on and the rows to hold out. Every fit keeps every class.

    `groups` gives the first row of each row's group, which no fold splits. Of very many images one
    sample is held out, `fair` ones first.
    """
    groups = torch.arange(len(known)) if groups is None else groups
    shuffled = torch.randperm(len(known), generator=known.generator())
    leaders = shuffled[groups[shuffled] == shuffled]
    if len(known) > _MANY_IMAGES and len(leaders) >= 5 * _HELD_OUT_OF_MANY:
        sets = [leaders[(~fair[leaders]).byte().argsort(stable=True)][:_HELD_OUT_OF_MANY]]
    else:
        by_class = leaders[known.targets[leaders].argsort(stable=True)]
        # With no more folds than a class has images, each fold takes from every class alike.
        # Otherwise the held-out image's class is always the smallest, and seems the least likely.
        # A fit on few scenes improves with each one, so small folds keep the threshold from
        # running high. Without classes they cost little.
        few = 10 if known.classes else 25
        most = max(int(known.targets[leaders].bincount().max()), 2)
        cheap = len(leaders) < _FEW_GROUPS and PATCHES not in known
        count = min(few if cheap else 5, most, len(leaders))
        sets = [by_class[start::count] for start in range(count)]
    sizes = known.targets.bincount()
    for each in sets:
        held = torch.isin(groups, each)
        held &= (known.targets[held].bincount(minlength=len(sizes)) < sizes)[known.targets]
        if held.any():
            yield (~held).nonzero()[:, 0], held.nonzero()[:, 0]
