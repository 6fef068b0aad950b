"""Finding runs of consecutive frames, which are not independent of each other.

A sequence shows in the data: the next file is among an image's nearest neighbours far more often
than chance allows. That holds even where no two frames are near-duplicates.
"""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.clusters import connected_components
from tau_probe.core.duplicates import MAX_GROUP_SHARE, MIN_WIDTH, SAME_SCENE, mean_squared_distance
from tau_probe.core.neighbours import best_similarity, nearest, product_blocks
from tau_probe.core.ranks import rows_by_group

MIN_UNITS = 3  # A held-out unit must be scored by a fit on at least two others.

_MIN_CLASS_SIZE = 6  # In a smaller class, every image is a near neighbour of every other.
_NEIGHBOURS = 4  # two frames on either side
_MAX_REFERENCES = 2000  # a bound on time
_ROWS_AT_ONCE = 8192  # a bound on memory

# A likelihood ratio test on each window of steps from one file to the next. Of these steps, 64 to
# 98% reach a near neighbour in video, and up to 16% in photos that are merely sorted by kind.
_NEAR_IN_VIDEO, _NEAR_IN_PHOTOS = 0.8, 0.2
_WINDOW = 24
_MIN_LOG_RATIO = 7.0  # odds of about 1,000 to 1
_MAX_GAP = 3  # A clip goes on past up to two odd frames, such as a flash.
_GROWING_APART = 0.67  # of the steps are shorter than three of them; by chance, half are

# A block is this many times as long as it takes frames to get most of the way to their usual
# distance, so that few of its frames have a close one in another block.
_BLOCK_LENGTHS = 16
_MOST_OF_THE_WAY = 0.75

# A new image continues a clip if it is within this many of the usual steps between frames, and
# well short of how near different clips come to each other.
_STEPS = 2.0
_SHORT_OF_OTHERS = 0.7
_FARTHEST = 4.0  # of squared distances between unit vectors


def find_clips(features: Tensor, paths: Sequence[str], targets: Tensor) -> Tensor:
    """For each row, the first row of its clip. A lone image is its own.

    A clip's rows are of one class, and follow each other by file name or in the given order.
    """
    own = torch.arange(len(features))
    classes = [rows for rows in rows_by_group(targets) if len(rows) >= _MIN_CLASS_SIZE]
    if not classes or features.shape[1] < MIN_WIDTH:
        return own
    search = _Search(features, classes)
    by_name = [_by_name(rows, paths) for rows in classes]
    ordered, edges = by_name, search.links(by_name)
    # Sorted as text, frame 11 comes between 109 and 110, so the given order must do far better.
    if len(as_given := search.links(classes)) > 2 * len(edges):
        ordered, edges = classes, as_given
    if not len(edges):
        return own
    first_rows = connected_components(len(features), edges)
    for rows in ordered:
        if len(first_rows[rows].unique()) < MIN_UNITS:
            for clip in rows_by_group(first_rows[rows]):
                for block in _blocks(features, rows[clip]):
                    first_rows[block] = block.min()
    return first_rows


def continues_a_clip(queries: Tensor, known: Tensor, units: Tensor, is_frame: Tensor) -> Tensor:
    """Which queries lie as close to a known frame as its own clip's do, and no other clip's.

    `units` numbers the clips and lone images among `known`.
    """
    frames = is_frame.nonzero()[:, 0]
    if not len(frames):
        return torch.zeros(len(queries), dtype=torch.bool)
    unit = F.normalize(known)
    rows = frames[torch.linspace(0, len(frames) - 1, min(len(frames), _MAX_REFERENCES)).long()]
    to_own, to_others = torch.empty(2, len(rows))
    for block, cosines in product_blocks(unit[rows], unit):
        distances, is_own = 2 - 2 * cosines, units[rows[block], None] == units
        to_others[block] = distances.masked_fill(is_own, _FARTHEST).amin(1)
        to_own[block] = distances.masked_fill(~is_own, _FARTHEST).kthvalue(2).values  # not itself
    limit = min(_STEPS * to_own.median(), _SHORT_OF_OTHERS * to_others.quantile(0.05))
    return 2 - 2 * best_similarity(queries, unit[frames], F.normalize) <= limit


class _Search:
    """Knows how close each row's nearest neighbours in its class are."""

    def __init__(self, features: Tensor, classes: list[Tensor]) -> None:
        self._features = features
        self._duplicate_limit = SAME_SCENE * mean_squared_distance(features, classes)
        self._radius, self._chance = torch.zeros(2, len(features))
        for rows in classes:
            spaced = torch.linspace(0, len(rows) - 1, min(len(rows), _MAX_REFERENCES)).long()
            count = min(max(len(rows) // 8, 2), _NEIGHBOURS)
            bank = F.normalize(features[rows[spaced]])
            # One more, because a reference is its own nearest neighbour.
            found = nearest(rows, bank, count + 1, lambda part: F.normalize(features[part]))
            # The margin keeps rounding from putting the last neighbour outside.
            self._radius[rows] = 2 - 2 * found.similarity[:, -1].cpu() + 1e-6
            # Either image of a pair may count the other as a neighbour, which adds about half.
            self._chance[rows] = max(1.5 * count / (len(bank) - 1), _NEAR_IN_PHOTOS)

    def links(self, classes: list[Tensor]) -> Tensor:
        """The pairs [P, 2] of rows that follow each other in a clip, given each class in order."""
        order = torch.cat(classes)
        class_of = torch.arange(len(classes)).repeat_interleave(torch.tensor([*map(len, classes)]))
        is_joined = torch.zeros(len(order) - 1, dtype=torch.bool)
        for gap in range(1, _MAX_GAP + 1):
            first, second = order[:-gap], order[gap:]
            same_class = class_of[:-gap] == class_of[gap:]
            distances = _distances(self._features, first, second)
            is_near = distances <= self._radius[first].maximum(self._radius[second])
            if gap == 1:
                steps = distances.masked_fill(~same_class, torch.inf)
                is_ordered = _in_ordered_window(is_near, self._chance[first], same_class)
            # While a scene stands still, its frames are all alike and none is the nearest.
            is_close = same_class & (is_near | (distances <= self._duplicate_limit))
            for spanned in range(gap):
                is_joined[spanned : spanned + len(is_close)] |= is_close
        run = F.pad((~is_joined).cumsum(0), (1, 0))
        in_clip = torch.isin(run, run[1:][is_joined & is_ordered])
        # A codec's key frame makes a jump too. A cut is as long as two frames of a run are apart.
        runs = [order[in_clip][rows] for rows in rows_by_group(run[in_clip])]
        is_joined |= steps < mean_squared_distance(self._features, runs)
        is_joined = self._without_kinds(order, is_joined & in_clip[:-1] & in_clip[1:])
        return torch.stack([order[:-1], order[1:]], 1)[is_joined]

    def _without_kinds(self, order: Tensor, is_joined: Tensor) -> Tensor:
        """Frames grow apart with time. Large runs that do not are photos sorted by kind."""
        run = F.pad((~is_joined).cumsum(0), (1, 0))
        starts = (run[:-_MAX_GAP] == run[_MAX_GAP:]).nonzero()[:, 0]
        to_next, to_later = (
            _distances(self._features, order[starts], order[starts + lag]) for lag in (1, _MAX_GAP)
        )
        if (to_next < to_later).float().mean() > _GROWING_APART:
            return is_joined
        return is_joined & (run.bincount()[run[1:]] <= MAX_GROUP_SHARE * len(order))


def _in_ordered_window(is_near: Tensor, chance: Tensor, counts: Tensor) -> Tensor:
    """Which steps lie in a window where so many are near that the files must be a sequence."""
    log_ratios = torch.where(
        is_near, _NEAR_IN_VIDEO / chance, (1 - _NEAR_IN_VIDEO) / (1 - chance)
    ).log()
    window = min(_WINDOW, len(is_near))
    passes = (log_ratios * counts).unfold(0, window, 1).sum(1) > _MIN_LOG_RATIO
    return F.pad(passes, (window - 1, window - 1)).unfold(0, window, 1).any(1)


def _blocks(features: Tensor, frames: Tensor) -> Iterator[Tensor]:
    """A long clip in parts that are nearly independent. A short or drifting one stays whole."""

    def apart(lag: int) -> float:
        return float(_distances(features, frames[:-lag], frames[lag:]).mean())

    usual, lag = mean_squared_distance(features, [frames]), 1
    while 2 * _BLOCK_LENGTHS * lag <= len(frames):
        # Counted from one step, as a sensor's noise adds alike to every distance.
        if apart(lag) - apart(1) >= _MOST_OF_THE_WAY * (usual - apart(1)):
            yield from frames.tensor_split(len(frames) // (_BLOCK_LENGTHS * lag))
            return
        lag = math.ceil(1.5 * lag)


def _distances(features: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The squared distance between the unit features of each pair of rows."""
    parts = zip(first.split(_ROWS_AT_ONCE), second.split(_ROWS_AT_ONCE), strict=True)
    cosines = [F.cosine_similarity(features[a], features[b]).cpu() for a, b in parts]
    return 2 - 2 * torch.cat(cosines)


def _by_name(rows: Tensor, paths: Sequence[str]) -> Tensor:
    """Numbers in names are compared as numbers, so frame 9 comes before frame 10."""

    def key(row: int) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), paths[row])

    return torch.tensor(sorted(rows.tolist(), key=key))
