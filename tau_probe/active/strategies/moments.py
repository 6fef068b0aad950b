"""Which rows show one moment, so that a person need look at only one of them."""

import bisect

import torch
from torch import Tensor

from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import TIME, Rows

MOMENT = 2000  # milliseconds. Frames of a video that are closer than this show one moment.
_BETWEEN_FILES = 1 << 36  # milliseconds, longer than any video


def moments_of(rows: Rows, whole_images: bool) -> Tensor | None:
    """Each row's place on one line of time, on which each file has a stretch of its own.

    With `whole_images`, the boxes of an image share its place. None if no rows could share one.
    """
    places = rows.places()
    if not (whole_images or any(TIME in place for place in places)):
        return None
    files: dict[object, int] = {}
    found = []
    for row, (path, place) in enumerate(zip(rows.paths, places, strict=True)):
        ref, key = ImageRef.parse(path), object()
        if TIME in place and (whole_images or ref.box is None):
            key = ref.without_region().absolute()
        elif whole_images and ref.box is not None:
            key = ref.without_box().absolute()
        found.append(files.setdefault(key, row) * _BETWEEN_FILES + round(1000 * place.get(TIME, 0)))
    return torch.tensor(found)


def near_any(moments: Tensor, others: Tensor) -> Tensor:
    moments, others = moments.cpu(), others.cpu().sort().values
    before = torch.searchsorted(others, moments - MOMENT, right=True)
    return torch.searchsorted(others, moments + MOMENT) > before


def near_an_earlier(moments: Tensor, is_out: Tensor) -> Tensor:
    """Going through them in order, and passing over those that are out already."""
    kept: list[int] = []
    found = torch.zeros(len(moments), dtype=torch.bool)
    for row, moment in enumerate(moments.tolist()):
        if not is_out[row]:
            place = bisect.bisect(kept, moment)
            if any(abs(moment - other) < MOMENT for other in kept[max(place - 1, 0) : place + 1]):
                found[row] = True
            else:
                kept.insert(place, moment)
    return found
