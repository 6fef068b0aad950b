"""Cutting a box out of its picture: for the network, or with its surroundings for a person."""

from PIL import Image, ImageDraw

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import Box
from .orientation import Corners, Size

_LEAST_INSIDE = 0.5  # A box may overhang, as that of an object at the edge does.
_SURROUNDINGS = 0.5  # of the box's longer side, on each side
_LEAST_SHOWN = 224  # pixels. A smaller view is enlarged, so that the outline hides little.
_OUTLINE = (0, 230, 255)  # cyan, which few objects are


def box_problem(corners: Corners, size: Size | None) -> str:
    """Why this cannot be a box of a picture of this size, if that is known. Empty if it can."""
    left, top, right, bottom = corners
    if right <= left or bottom <= top:
        return "the box is empty"
    width, height = size or (right, bottom)
    across, down = min(right, width) - max(left, 0), min(bottom, height) - max(top, 0)
    if min(across, down) <= 0 or across * down < _LEAST_INSIDE * (right - left) * (bottom - top):
        return "the box lies outside its image" + (f" of {width} x {height}" if size else "")
    return ""


def cropped(picture: Image.Image, box: Box) -> Image.Image:
    """With no margin, which would let the neighbours in, and found new objects less well."""
    return picture.crop(_grown(picture, box, 0, 0))


def in_surroundings(picture: Image.Image, box: Box) -> Image.Image:
    """A square around the box, as far as the picture reaches, with the box outlined."""
    x, y, width, height = box
    side = (1 + 2 * _SURROUNDINGS) * max(width, height)
    left, top, *_ = region = _grown(picture, box, (side - width) / 2, (side - height) / 2)
    view = picture.crop(region)
    scale = max(_LEAST_SHOWN / max(view.size), 1)
    view = view.resize((round(view.width * scale), round(view.height * scale)))
    line = max(2, max(view.size) // 100)
    outline = (
        max((x - left) * scale - line, 0),
        max((y - top) * scale - line, 0),
        min((x + width - left) * scale + line, view.width) - 1,
        min((y + height - top) * scale + line, view.height) - 1,
    )
    ImageDraw.Draw(view).rectangle(outline, outline=_OUTLINE, width=line)
    return view


def _grown(picture: Image.Image, box: Box, across: float, down: float) -> tuple[int, int, int, int]:
    x, y, width, height = box
    if problem := box_problem((x, y, x + width, y + height), picture.size):
        raise ImageError(problem)
    across, down = round(across), round(down)
    right, bottom = min(x + width + across, picture.width), min(y + height + down, picture.height)
    return max(x - across, 0), max(y - down, 0), right, bottom
