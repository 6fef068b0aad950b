"""Moving patch features to a spill file as they are read, so that they do not fill memory."""

import zlib
from collections import Counter
from dataclasses import replace

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.patches import PATCHES, Patches, SpillFile

_SAMPLED_PATCHES = 2**20  # those of about 1,000 images at 448 pixels
_MIN_IMAGES_PER_CLASS = 4  # always kept, so that the sample misses no class; not tuned
_MIN_PATCHES_PER_IMAGE = 256  # Smaller grids count as this, which bounds the number of images.


class PatchSpiller:
    """Moves each chunk's patches to a spill file. With `sampled`, only a bounded share of them.

    An image's content decides whether it is in the sample, so order cannot bias it. `total` is
    how many images will come, if that is known.
    """

    def __init__(self, total: int | None, *, sampled: bool) -> None:
        self._total, self._sampled = total or 0, sampled
        self._spill_file: SpillFile | None = None
        self._seen = Counter[str | None]()

    def __call__(self, images: Embeddings) -> Embeddings:
        if PATCHES not in images.extras:
            return images
        patches = Patches.of(images.extras[PATCHES])
        if self._spill_file is None:
            self._spill_file = SpillFile()
        grids = list(patches.grids)
        for row, key in enumerate(images.identities()):
            if (grid := grids[row]) is not None:
                kept = self._keeps(key, images.labels[row], grid.shape[0] * grid.shape[1])
                grids[row] = self._spill_file.put(patches.grid(row)) if kept else None
        spilled = replace(patches, grids=grids).as_output()
        return replace(images, extras=images.extras | {PATCHES: spilled})

    def _keeps(self, key: str, label: str | None, count: int) -> bool:
        self._seen[label] += 1
        if not self._sampled or label == JUNK or self._seen[label] <= _MIN_IMAGES_PER_CLASS:
            return True
        images_that_fit = _SAMPLED_PATCHES / max(count, _MIN_PATCHES_PER_IMAGE)
        share = images_that_fit / max(self._total, self._seen.total())
        return zlib.crc32(key.encode()) < share * 2**32
