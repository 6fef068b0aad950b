"""The pool that a run draws on. Only each round's subset of it is ever decoded."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source


class Pool:
    """With `oracle`, it knows its own labels, and gives them only through `answer`."""

    def __init__(
        self,
        data: Any,
        root: PathLike | None,
        fps: float | None,
        *,
        oracle: bool,
        imbalance: float,
        seed: int,
    ) -> None:
        if imbalance > 1 and not oracle:
            raise TauProbeError(
                f"{argument('imbalance')} uses the pool's own labels, so it needs "
                f"{argument('oracle', True)}."
            )
        items = [
            replace(item, path=absolute(item.path), content=None)
            for item in Source(data, labelled=oracle, root=root, fps=fps)
        ]
        if not items or not all(item.path for item in items):
            raise TauProbeError("The pool must be image files, and there must be some.")
        if oracle and not all(item.label or item.error for item in items):
            raise TauProbeError(
                f"{argument('oracle', True)} needs a label for every image in the pool."
            )
        if imbalance > 1:
            items = long_tailed(items, imbalance, seed)
        self._items = {item.path: item for item in items}
        self.classes = sorted({item.label for item in items if item.label} - {JUNK})

    def answer(self, path: str) -> str | None:
        return self._items[path].label

    def subset(self, size: int, asked: Collection[str], seed: int) -> list[Item]:
        """A random sample of the images that have not been asked about, without their labels."""
        items = [item for path, item in self._items.items() if path not in asked]
        order = np.random.default_rng(seed).permutation(len(items))
        return [Item.at(items[row].ref, **items[row].metadata()) for row in order[:size]]


def long_tail_counts(largest: int, classes: int, ratio: float) -> list[int]:
    """Class sizes that fall geometrically from `largest` to `largest / ratio`."""
    steps = max(classes - 1, 1)
    # The 1e-9 keeps a whole number that rounding has put just below itself from losing 1.
    return [max(1, math.floor(largest * ratio ** (-i / steps) + 1e-9)) for i in range(classes)]


def long_tailed(items: list[Item], ratio: float, seed: int) -> list[Item]:
    """The classes shrink in the order of their names."""
    sizes = Counter(item.label for item in items if item.label)
    counts = long_tail_counts(max(sizes.values()), len(sizes), ratio)
    room = Counter(dict(zip(sorted(sizes), counts, strict=True)))
    kept = []
    for row in np.random.default_rng(seed).permutation(len(items)):
        if (label := items[row].label) and room[label] > 0:
            room[label] -= 1
            kept.append(row)
    return [items[row] for row in sorted(kept)]
