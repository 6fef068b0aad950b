"""Which known image an image is most like, and which flagged images are like each other."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import JUNK, Embeddings

_GROUPS, _MIN_GROUP = 8, 3
_ALIKE = 0.4  # the mean cosine between directions from the known images


class NearestKnown:
    def __init__(self, sample: Embeddings) -> None:
        rows = [row for row, label in enumerate(sample.labels) if label != JUNK]
        self.features = F.normalize(sample.features[rows])
        self._paths = [sample.paths[row] for row in rows]

    def __call__(self, features: Tensor) -> list[str]:
        if not (any(self._paths) and len(features)):
            return [""] * len(features)
        rows = torch.cat([(part @ self.features.T).argmax(1) for part in features.split(1024)])
        return [self._paths[row] for row in rows.tolist()]


def lookalike_groups(flagged: Tensor, known: Tensor) -> list[np.ndarray]:
    """Groups of unit rows that lie in one direction from the known images, the largest first."""
    if len(flagged) < _MIN_GROUP:
        return []
    from scipy.cluster.hierarchy import fcluster, linkage

    directions = F.normalize(flagged - _centre(flagged, known)).double()
    distances = F.pdist(directions).square().numpy() / 2
    assigned = fcluster(linkage(distances, "average"), 1 - _ALIKE, "distance")
    groups = [np.flatnonzero(assigned == group) for group in dict.fromkeys(assigned)]
    return sorted((g for g in groups if len(g) >= _MIN_GROUP), key=len, reverse=True)[:_GROUPS]


class Grouper:
    """Numbers any flagged image by the groups among those that scored highest."""

    def __init__(self, highest: Tensor, known: Tensor) -> None:
        highest = highest if len(highest) else known[:0]
        self._groups = lookalike_groups(highest, known)
        self._highest, self._centre = highest, _centre(highest, known)
        self._directions = F.normalize(highest - self._centre)

    def members(self) -> dict[int, Tensor]:
        """The features of each group's highest images, by its number."""
        return {number: self._highest[rows] for number, rows in enumerate(self._groups, 1)}

    def __call__(self, features: Tensor) -> list[int | None]:
        if not (self._groups and len(features)):
            return [None] * len(features)
        cosines = F.normalize(F.normalize(features) - self._centre) @ self._directions.T
        best, number = torch.stack([cosines[:, rows].mean(1) for rows in self._groups], 1).max(1)
        # One of the highest keeps the group that clustering gave it, as the report shows.
        own = torch.zeros(len(self._highest), dtype=torch.long)
        for index, rows in enumerate(self._groups, 1):
            own[rows] = index
        closest, row = cosines.max(1)
        found = torch.where(closest > 1 - 1e-5, own[row], (number + 1) * (best >= _ALIKE))
        return [group or None for group in found.tolist()]


def _centre(flagged: Tensor, known: Tensor) -> Tensor:
    return (known if len(known) else flagged).mean(0)
