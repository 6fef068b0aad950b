"""Holding out a long video by blocks of time, where there are too few clips to hold out whole."""

import os

import torch
from torch import Tensor

from tau_probe.core.image_ref import ImageRef
from tau_probe.core.labels import plain_text
from tau_probe.core.ranks import rows_by_group
from tau_probe.core.rows import TIME, Rows
from .clips import MIN_UNITS

# Few long blocks, so that few held-out frames lie next to a fitted one.
_LEAST_SECONDS = 10
_MOST_BLOCKS = 8


def frame_times(rows: Rows) -> Tensor:
    """NaN for a row that is no frame, or whose group is the user's own and not its video."""
    times = torch.full((len(rows),), torch.nan, dtype=torch.float64)
    for row, place in enumerate(rows.places()):
        if TIME in place:
            name = plain_text(os.path.basename(ImageRef.parse(rows.paths[row]).file))
            if rows.groups[row].casefold().endswith(name.casefold()):
                times[row] = place[TIME]
    return times


def in_blocks(leaders: Tensor, times: Tensor, targets: Tensor) -> Tensor:
    """`leaders`, with the clips of any class that has too few of them cut into blocks."""
    leaders = leaders.clone()
    if times.isnan().all():
        return leaders
    of_classes = (leaders[rows].unique() for rows in rows_by_group(targets))
    clips = {clip for each in of_classes if len(each) < MIN_UNITS for clip in each.tolist()}
    for clip in clips:
        frames = ((leaders == clip) & ~times.isnan()).nonzero()[:, 0]
        if not len(frames):
            continue
        since = times[frames] - times[frames].min()
        count = min(int(since.max() // _LEAST_SECONDS), _MOST_BLOCKS)
        if count > 1:
            for block in rows_by_group((count * since / since.max()).long().clamp(max=count - 1)):
                leaders[frames[block]] = frames[block].min()
    return leaders
