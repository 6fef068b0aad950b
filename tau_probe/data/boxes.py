"""From a box as an annotation file gives it, to a row in the pixels of the upright image."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import ANNOTATION
from .decode.crops import box_problem
from .decode.images import stored_size
from .decode.orientation import Corners, Size, upright_corners, upright_size
from .frames import names_video
from .items import Item
from .remote import open_file

NO_BOX = "image with no box"
_FARTHEST = 1e9  # pixels; a bound on the length of a path


@dataclass(frozen=True, slots=True)
class GivenBox:
    """`corners` are in pixels, or with `is_relative` in shares of the upright image."""

    id: str
    label: str | None
    corners: Corners
    is_relative: bool = False
    problem: str = ""  # why the file's entry is no box

    @classmethod
    def unreadable(cls, id: str, label: str | None, problem: str) -> "GivenBox":
        return cls(id, label, (0, 0, 0, 0), problem=problem)


class Header(NamedTuple):
    stored: Size
    orientation: int

    @property
    def upright(self) -> Size:
        return upright_size(self.stored, self.orientation)

    def was_ignored(self, declared: Size | None, otherwise: bool = False) -> bool:
        """Whether the tool that declared this size ignored the orientation, if the size tells."""
        if declared is None or self.stored == self.upright:
            return otherwise
        return declared == self.stored


def header_of(image: ImageRef) -> Header | None:
    """None for a file that is unreadable, or costly to open. Decoding checks its boxes later."""
    if not (image.is_remote or image.member or image.frame is not None or names_video(image)):
        with suppress(OSError, ValueError, ImageError), open_file(image) as file:
            return Header(*stored_size(file))
    return None


def numbers(cells: Iterable[object]) -> list[float]:
    """A ValueError unless each is a usable number. A decimal comma counts as a point."""
    values = [float(str(cell).replace(",", ".")) for cell in cells]
    if not all(abs(value) < _FARTHEST for value in values):
        raise ValueError("not a finite number")
    return values


def around(points: list[float]) -> Corners:
    """The box of a polygon, given as x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def declared_size(width: object, height: object) -> Size | None:
    """Tools write 0, or nothing, for a size that they do not know."""
    with suppress(ValueError):
        across, down = map(round, numbers([width, height]))
        return (across, down) if across > 0 and down > 0 else None
    return None


def box_item(
    image: Item,
    box: GivenBox,
    header: Header | None,
    declared: Size | None,
    *,
    exif_ignored: bool = False,
) -> Item:
    """The row of one box. `declared` is the image's size by the annotation file.

    Where that size cannot tell whether the box follows the EXIF orientation, `exif_ignored` does.
    """
    corners, problem = box.corners, box.problem
    size = header.upright if header else None
    if box.is_relative:
        if size is None:
            problem = problem or "its image cannot be read, so the box's pixels are not known"
        corners = _scaled(corners, size or (0, 0))
    elif header and declared not in (None, header.stored, header.upright):
        problem = problem or (
            "it was annotated at {} x {} pixels, and the image has {} x {}"
        ).format(*declared or (), *header.upright)
    elif header and header.was_ignored(declared, exif_ignored):
        corners = upright_corners(corners, header.stored, header.orientation)
    left, top, right, bottom = map(_nearest_pixel, corners)
    problem = problem or box_problem((left, top, right, bottom), size)
    if size and not problem:
        right, bottom = min(right, size[0]), min(bottom, size[1])
    left, top = max(left, 0), max(top, 0)
    ref = replace(image.ref, box=(left, top, max(right - left, 0), max(bottom - top, 0)))
    error = f"{ANNOTATION} {box.id}: {problem}" if problem else ""
    return replace(image, path=str(ref), label=box.label, error=error).with_cell(ANNOTATION, box.id)


def is_box_error(error: str) -> bool:
    """Whether a row's error is its annotation's fault, and not its image's."""
    return error.startswith((f"{ANNOTATION} ", "the box "))


def _scaled(shares: Corners, size: Size) -> Corners:
    (left, top, right, bottom), (width, height) = shares, size
    return left * width, top * height, right * width, bottom * height


def _nearest_pixel(value: float) -> int:
    """Hundredths first, so that YOLO's six decimals round as the pixels that they came from."""
    return math.floor(round(value, 2) + 0.5)
