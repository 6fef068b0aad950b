"""The columns of a table that give each row a box."""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tau_probe.core.errors import require, warn
from tau_probe.core.rows import ANNOTATION
from tau_probe.data.boxes import GivenBox, box_item, declared_size, header_of, numbers
from tau_probe.data.decode.orientation import Corners
from tau_probe.data.items import Item
from .reader import TableRow

_LABELS = ("label", "class", "class_name", "category", "category_name", "label_name", "name")
_CORNERS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
)
_SIZES = (("w", "h"), ("bbox_width", "bbox_height"), ("bbox_w", "bbox_h"), ("width", "height"))
_TOP_LEFT = (
    ("x", "y"),
    ("left", "top"),
    ("xmin", "ymin"),
    ("x_min", "y_min"),
    ("bbox_x", "bbox_y"),
)
_CENTRES = (("cx", "cy"), ("x_center", "y_center"), ("xcenter", "ycenter"))
_IMAGE_SIZES = (("image_width", "image_height"), ("width", "height"))
_LARGEST_SHARE = 1.5  # A table with no larger value gives shares of the image, and not pixels.
_HEADERS_KEPT = 1024


@dataclass
class BoxColumns:
    """`names` are two corners, or a point and a size. That point may be the centre."""

    names: tuple[str, ...]
    image_size: tuple[str, ...]
    label: str
    is_relative: bool = False

    def __post_init__(self) -> None:
        self._header_of = functools.lru_cache(_HEADERS_KEPT)(header_of)

    @classmethod
    def find(
        cls, table: str, rows: Callable[[], Iterable[TableRow]], headings: Mapping[str, str]
    ) -> "BoxColumns | None":
        if "hash" in headings and "picked" in headings:  # Ours, whose paths name any boxes.
            return None
        with_sizes = (point + size for point in (*_CENTRES, *_TOP_LEFT) for size in _SIZES)
        names = next((each for each in (*_CORNERS, *with_sizes) if headings.keys() >= {*each}), ())
        if not names:
            if "bbox" in headings:
                warn(
                    f"{table} is read as whole images: its `bbox` could be two corners, or a "
                    "corner and a size. For boxes, split it into x, y, w, h or x1, y1, x2, y2."
                )
            return None
        others = headings.keys() - {*names}
        image_size = next((each for each in _IMAGE_SIZES if others >= {*each}), ())
        found = cls(names, image_size, next((each for each in _LABELS if each in others), "label"))
        found.is_relative = found._are_shares(rows())
        require(
            not (found.is_relative and names[:2] == ("x", "y")),
            f"{table} gives its boxes as shares of the image, where x and y could be the centre or "
            "the top left corner. Rename them cx and cy, or left and top.",
        )
        return found

    @property
    def own(self) -> tuple[str, ...]:
        """The columns that become a row's path and label, and so do not travel with it."""
        return (*self.names, self.label)

    def is_blank(self, row: Mapping[str, str]) -> bool:
        return not any(row.get(name, "").strip() for name in self.names)

    def item(self, image: Item, row: Mapping[str, str], line: int) -> Item:
        key = row.get(ANNOTATION, "").strip() or str(line)
        try:
            corners = self._corners(*numbers(row.get(name, "") for name in self.names))
            box = GivenBox(key, None, corners, self.is_relative)
        except ValueError:
            box = GivenBox.unreadable(key, None, "the box is not four numbers")
        sides = [row.get(name) for name in self.image_size]
        declared = declared_size(*sides) if sides else None
        return box_item(image, box, self._header_of(image.ref), declared)

    def _corners(self, x: float, y: float, third: float, fourth: float) -> Corners:
        if self.names in _CORNERS:
            return x, y, third, fourth
        if self.names[:2] in _CENTRES:
            x, y = x - third / 2, y - fourth / 2
        return x, y, x + third, y + fourth

    def _are_shares(self, rows: Iterable[TableRow]) -> bool:
        largest = 0.0
        for _, row in rows:
            with suppress(ValueError):
                largest = max(largest, *numbers(row.get(name, "") for name in self.names))
            if largest > _LARGEST_SHARE:
                return False
        return largest > 0
