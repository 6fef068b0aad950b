"""A detection set as rows, one for each box."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tau_probe.core.errors import require, warn
from tau_probe.core.image_ref import SEPARATOR, ImageRef
from tau_probe.core.spellings import Spellings
from tau_probe.data.boxes import NO_BOX, box_item, header_of
from tau_probe.data.items import Item
from .base import AnnotatedImage, Annotations
from .layouts import Splits


def box_items(
    path: str, splits: Splits, passed_over: Counter[str], *, labelled: bool
) -> Iterator[Item]:
    """With `labelled`, only the training split, so that a fit never sees the test images."""
    if labelled and len(splits) > 1:
        train = next((name for name in splits if "train" in name.lower()), "")
        other = shlex.quote(path + SEPARATOR + next(name for name in splits if name != train))
        require(train, f"{path} has several splits. Name one, as in {other}.")
        warn(f"Of {path}, only the split {train} is read. Name any other, as in {other}.")
        splits = {train: splits[train]}
    spell, seen = Spellings(), set[str]()
    for part in (part for parts in splits.values() for part in parts):
        own = set()
        for image, items in items_by_image(part, passed_over):
            require(
                not (labelled and image.is_predicted),
                f"{image.source} holds a detector's predictions, and not labels. Give it to "
                "`score`, `select` or `label` as the pool.",
            )
            if image.path in seen:  # Small sets often give one folder as two splits.
                continue
            own.add(image.path)
            for item in items:
                yield replace(item, label=spell(item.label, image.source) if labelled else None)
        seen |= own


def items_by_image(
    part: Annotations, passed_over: Counter[str]
) -> Iterator[tuple[AnnotatedImage, list[Item]]]:
    images = list(part.images(passed_over))
    refs = [ImageRef.parse(image.path) for image in images]
    headers = [header_of(ref) if i.boxes else None for i, ref in zip(images, refs, strict=True)]
    # A size cannot show whether a picture was seen upside down, but its neighbours' sizes can.
    exif_ignored = any(
        header and header.was_ignored(image.declared)
        for image, header in zip(images, headers, strict=True)
    )
    for image, ref, header in zip(images, refs, headers, strict=True):
        if image.problem:
            yield image, [Item(image.path, error=image.problem)]
        elif not image.boxes:
            passed_over[NO_BOX] += 1
        else:
            whole, size = Item.at(ref), image.declared
            boxes = (
                box_item(whole, b, header, size, exif_ignored=exif_ignored) for b in image.boxes
            )
            yield image, list(boxes)
