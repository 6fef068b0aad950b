"""The group of a frame or box is its file, unless the user gave one. That can be the wrong size.

One long video is too large to hold out whole, and an image is too small if it is a video's frame.
"""

import os

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.image_ref import SEPARATOR, ImageRef
from tau_probe.core.labels import plain_text
from tau_probe.core.ranks import rows_by_group
from tau_probe.core.rows import TIME, Rows
from .clips import MIN_UNITS, find_clips

# Few long blocks, so that few held-out frames lie next to a fitted one.
_LEAST_SECONDS = 10
_MOST_BLOCKS = 8


def frame_times(rows: Rows) -> Tensor:
    """NaN for a row that is no frame, or whose group is the user's own."""
    times = torch.full((len(rows),), torch.nan, dtype=torch.float64)
    for row, place in enumerate(rows.places()):
        if TIME in place and _is_grouped_by_file(rows, row):
            times[row] = place[TIME]
    return times


def with_clips_of_boxes(leaders: Tensor, features: Tensor, rows: Rows) -> Tensor:
    """`leaders`, with the boxes of images that follow each other in a clip joined."""
    refs = {row: ImageRef.parse(path) for row, path in enumerate(rows.paths) if SEPARATOR in path}
    of_stills = [row for row, ref in refs.items() if ref.box and ref.frame is None]
    boxes = torch.tensor([row for row in of_stills if _is_grouped_by_file(rows, row)])
    if not len(boxes):
        return leaders
    images, image_of = leaders[boxes].unique(return_inverse=True)
    sums = torch.zeros(len(images), features.shape[1])  # An image is described by its objects.
    sums.index_add_(0, image_of, F.normalize(features[boxes]).cpu())
    paths = [rows.paths[row] for row in images.tolist()]
    first_frame = find_clips(sums, paths, torch.zeros_like(images))
    return leaders.index_put((boxes,), images[first_frame][image_of])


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


def _is_grouped_by_file(rows: Rows, row: int) -> bool:
    """By the name alone, as the file may have moved since its group was noted."""
    ref = ImageRef.parse(rows.paths[row])
    name = plain_text(os.path.basename(ref.member or ref.file))
    return rows.groups[row].casefold().endswith(name.casefold())
