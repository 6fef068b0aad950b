"""One sample of the images, from which everything about a new encoder is settled."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from statistics import median

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError
from tau_probe.data.decode.raster import Bands, Window
from tau_probe.data.fetch import read_content
from tau_probe.data.intensity import deep_items, item_may_be_deep, learn_window
from tau_probe.data.items import Item
from tau_probe.data.sources import Source

_IMAGES_A_SOURCE = 128  # An archive's are held in memory, so the sample stays small.
# Each of these is decoded at full size, so they take only as many as they need.
_IMAGES_FOR_WINDOW = 64
_IMAGES_FOR_SIDE = 9


class ImageSample:
    """It is drawn when first needed, and no later pass over the sources misses its images.

    Of a source that can only be read in order, it holds the first images, unless some of those are
    deep or `spread` is set.
    """

    def __init__(self, sources: Sequence[Source], *, spread: bool = False) -> None:
        self._sources, self._spread = sources, spread

    @cached_property
    def _by_source(self) -> list[list[Item]]:
        def needs_spreading(item: Item) -> bool:
            return self._spread or item_may_be_deep(item)

        return [source.sample(_IMAGES_A_SOURCE, needs_spreading) for source in self._sources]

    def items(self, each: int = _IMAGES_A_SOURCE) -> list[Item]:
        """About `each` images of every source, evenly spaced, in their order."""
        return [item for items in self._by_source for item in items[:: max(1, len(items) // each)]]

    @cached_property
    def deep(self) -> list[Item]:
        """Those of more than 8 bits; none if they are rare."""
        return deep_items(self.items(_IMAGES_FOR_WINDOW))

    def window(self, bands: Bands | None) -> Window | None:
        return learn_window(self.deep, bands)

    def usual_box_side(self) -> float | None:
        """The median side of a square with a box's area. None unless all the rows are boxes."""
        boxes = [item.ref.box for item in self.items() if not item.error]
        sides = [(box[2] * box[3]) ** 0.5 for box in boxes if box is not None]
        return median(sides) if sides and len(sides) == len(boxes) else None

    def usual_side(self, preprocessing: Preprocessing) -> float | None:
        """The median side of a square with an image's area. None if no image can be read."""
        sides = []
        for item in self.items(_IMAGES_FOR_SIDE):
            with suppress(ImageError):  # The embedding pass reports it.
                width, height = preprocessing.decode(read_content(item), lambda image: image.size)
                sides.append((width * height) ** 0.5)
        return median(sides) if sides else None
