"""Every hold-out: which rows are fitted on, and which may calibrate or test that fit.

A held-out image must be as new to the fit as a future image is. So every split follows three rules:

- rows that share a group, such as a patient or a clip, stay on one side;
- the fit keeps every class;
- only randomly sampled rows set a threshold, as a strategy picks unusual images.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.duplicates import near_duplicate_groups
from tau_probe.core.embeddings import JUNK, VIEWS
from tau_probe.core.kept_name import SAMPLED
from tau_probe.core.patches import PATCHES
from tau_probe.core.rows import Rows
from .batches import FittingSet
from .clips import MIN_UNITS, find_clips
from .file_groups import frame_times, in_blocks, with_clips_of_boxes

_RANDOM_PICKS = ("", "random", SAMPLED)

# Above this many images, several fits take minutes, and one large hold-out is as good.
_MANY_IMAGES = 20_000
_HELD_OUT_OF_MANY = 3000
# A fit's time also grows with images times classes. Above this, one fold is enough if it is large.
_MANY_LOGITS = 10_000_000
_LARGE_FOLD = 1000

# A fit on few groups improves with each one. Small folds keep the fit that is measured close to
# the final one, and so keep the threshold from running high. Without classes they cost little.
_FOLDS = 5
_FOLDS_OF_FEW_GROUPS = 10
_FEW_GROUPS = 1500
_FEW_GROUPS_WITH_VIEWS = 200  # A scorer that reads views trains a head in each fold.
_FOLDS_OF_FEW_UNLABELLED_GROUPS = 25
_FEW_UNLABELLED_GROUPS = 500

_MAX_WITHHELD = 5000  # More would cost training images, and barely steady the threshold.


class Split(NamedTuple):
    fitted: Tensor
    held: Tensor


class Groups(NamedTuple):
    """The rows that are not independent of each other."""

    leaders: Tensor  # for each row, the first row of its group
    distinct: Tensor  # False for all but one of a group of near-duplicates
    oversized: list[int]  # the sizes of near-duplicate groups too large to hold out whole
    is_frame: Tensor  # True for the rows of a clip


def randomly_sampled(picked: Sequence[str]) -> Tensor:
    """Which rows no selection strategy chose."""
    return torch.tensor([each in _RANDOM_PICKS for each in picked], dtype=torch.bool)


def find_groups(known: FittingSet, about: Rows) -> Groups:
    """The groups that the user named, and among the other rows, clips and near-duplicates."""
    rows, names = torch.arange(len(known)), about.groups
    unnamed = rows[[not name for name in names]]
    features = known.features if len(unnamed) == len(known) else known.features[unnamed]
    targets = known.targets[unnamed]
    first_duplicate, oversized = near_duplicate_groups(features, targets)
    paths = [about.paths[row] for row in unnamed.tolist()]
    first_frame = find_clips(features, paths, targets)
    in_clip = first_frame.bincount(minlength=len(unnamed))[first_frame] > 1

    leaders = torch.from_numpy(_leaders(names))
    leaders[unnamed] = unnamed[torch.where(in_clip, first_frame, first_frame[first_duplicate])]
    distinct = torch.ones(len(known), dtype=torch.bool)  # The images of a named group all count.
    distinct[unnamed] = unnamed[first_duplicate] == unnamed
    leaders, times = with_clips_of_boxes(leaders, known.features, about), frame_times(about)
    is_frame = torch.isin(rows, unnamed[in_clip]) | ~times.isnan()
    return Groups(in_blocks(leaders, times, known.targets), distinct, oversized, is_frame)


def folds(known: FittingSet, is_random: Tensor, groups: Groups, count: int = 0) -> Iterator[Split]:
    """Stratified folds of whole groups. Of very many images or classes, one is held out."""
    shuffled = torch.randperm(len(known), generator=known.generator())
    leaders = shuffled[groups.leaders[shuffled] == shuffled]
    if len(known) > _MANY_IMAGES and len(leaders) >= _FOLDS * _HELD_OUT_OF_MANY:
        random_first = leaders[(~is_random[leaders]).byte().argsort(stable=True)]
        held_groups = [random_first[:_HELD_OUT_OF_MANY]]
    else:
        strata = known.targets + known.classes * known.is_labelled
        by_class = leaders[strata[leaders].argsort(stable=True)]
        count = count or _fold_count(known, leaders)
        held_groups = [by_class[start::count] for start in range(count)]
        is_slow = len(known) * known.classes > _MANY_LOGITS
        if is_slow and is_random[held_groups[0]].sum() >= _LARGE_FOLD:
            held_groups = held_groups[:1]
    for each in held_groups:
        held = torch.isin(groups.leaders, each)
        is_last_of_class = ~torch.isin(known.targets, known.targets[known.is_labelled & ~held])
        held &= ~(known.is_labelled & is_last_of_class)
        if held.any():
            yield Split((~held).nonzero()[:, 0], held.nonzero()[:, 0])


def calibration_folds(known: FittingSet, is_random: Tensor, groups: Groups) -> list[Split]:
    """`folds`, in which one image stands for each held-out group of near-duplicates."""
    return [
        Split(fitted, held[groups.distinct[held]])
        for fitted, held in folds(known, is_random, groups)
    ]


def without_classes(
    known: FittingSet, splits: Sequence[Split], count: int
) -> Iterator[tuple[Split, Tensor]]:
    """`count` times: one of `splits` without a third of the classes, and those classes' rows."""
    order = torch.randperm(known.classes, generator=known.generator())
    unseen = max(1, round(known.classes / 3))
    for number in range(count):
        is_new = torch.isin(known.targets, order.roll(number * unseen)[:unseen])
        fitted, held = splits[number % len(splits)]
        yield Split(fitted[~is_new[fitted]], held[~is_new[held]]), is_new.nonzero()[:, 0]


def _fold_count(known: FittingSet, leaders: Tensor) -> int:
    wanted = _FOLDS
    few = _FEW_GROUPS_WITH_VIEWS if VIEWS + "features" in known else _FEW_GROUPS
    if len(leaders) < few and PATCHES not in known:  # Each fit on patches is slow.
        is_cheap = not known.classes and len(leaders) < _FEW_UNLABELLED_GROUPS
        wanted = _FOLDS_OF_FEW_UNLABELLED_GROUPS if is_cheap else _FOLDS_OF_FEW_GROUPS
    # With no more folds than a class has groups, each fold takes from every class alike.
    # Otherwise the held-out image's class is always the smallest, and seems the least likely.
    largest_class = int(known.targets[leaders].bincount().max())
    return min(wanted, max(largest_class, 2), len(leaders))


def withhold(rows: Rows, share: float, seed: int) -> np.ndarray:
    """Which rows to keep from an encoder's training, so that they can calibrate it."""
    order = np.random.default_rng(seed).permutation(len(rows)).tolist()
    # The group of one image of each class must be trained on.
    one_of_each_class = {rows.labels[row]: row for row in order}
    count = min(round(share * len(rows)), _MAX_WITHHELD)
    return _whole_groups(rows, order, count, trained=one_of_each_class.values())


def withhold_from_batch(batch: Rows, count: int, trained_groups: Collection[str]) -> np.ndarray:
    """Which of a round's picks to withhold, before their labels are known."""
    trained = [row for row, name in enumerate(batch.groups) if name and name in trained_groups]
    return _whole_groups(batch, range(len(batch)), count, trained=trained)


def still_withheld(rows: Rows, hashes: Collection[str]) -> np.ndarray:
    """Which of the rows that rounds withheld can stay so, now that their labels are known.

    The only images of a class must be trained on, and so must a group that is trained on in part.
    """
    leaders = _leaders(rows.groups)
    held = np.array([content in hashes for content in rows.hashes], bool)
    # Junk neither trains the encoder nor calibrates, so it has no bearing on its group.
    is_known = np.array([label != JUNK for label in rows.labels], bool)
    held &= is_known & ~np.isin(leaders, leaders[is_known & ~held])
    trained_classes = {rows.labels[row] for row in np.flatnonzero(~held)}
    is_needed = np.array([label not in trained_classes for label in rows.labels], bool)
    return held & ~np.isin(leaders, leaders[held & is_needed])


def _whole_groups(
    rows: Rows, order: Sequence[int], count: int, trained: Collection[int]
) -> np.ndarray:
    """A mask of about `count` rows: whole groups, taken in `order` of their first rows."""
    leaders = _leaders(rows.groups).tolist()
    members = defaultdict(list)
    for row, leader in enumerate(leaders):
        if rows.labels[row] != JUNK:
            members[leader].append(row)
    selected = (~randomly_sampled(rows.picked)).nonzero()[:, 0].tolist()
    barred = {leaders[row] for row in (*trained, *selected)}
    most = max(count, len(rows) // 2)  # One large group must not take most of the training set.
    held: list[int] = []
    groups = 0
    for leader in order:
        if len(held) >= count and groups >= min(MIN_UNITS, count):
            break
        if members[leader] and leader not in barred and len(held) + len(members[leader]) <= most:
            held += members[leader]
            groups += 1
    if groups < min(MIN_UNITS, count):  # So few could set no threshold, so they may as well train.
        held = []
    return np.isin(np.arange(len(rows)), held)


def _leaders(names: Sequence[str]) -> np.ndarray:
    """For each row, the first row with its group's name. A row with no name is its own group."""
    first: dict[str, int] = {}
    leaders = [first.setdefault(name, row) if name else row for row, name in enumerate(names)]
    return np.array(leaders, np.int64)
