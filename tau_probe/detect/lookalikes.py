"""Each image's nearest known image, and clusters of flagged images that look alike."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.clusters import average_linkage
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.neighbours import nearest
from tau_probe.core.ranks import rows_by_group

# The least mean cosine within a group, around the known images. It is strict, because a person
# sees the group and should find it alike at a glance.
_GROUP_THRESHOLD = 0.4
_MIN_GROUP_SIZE = 3
_MAX_GROUPS = 8  # as many as a report shows
_SAME_IMAGE = 1 - 1e-5  # a cosine of 1, but for rounding


class NearestKnown:
    """Maps features to the path of the nearest known image, or "" if the probe has no paths."""

    def __init__(self, sample: Embeddings) -> None:
        rows = [row for row, label in enumerate(sample.labels) if label != JUNK]
        self.features = F.normalize(sample.features[rows])
        self._paths = [sample.paths[row] for row in rows]

    def __call__(self, features: Tensor) -> list[str]:
        if not any(self._paths):
            return [""] * len(features)
        return [self._paths[row] for row in nearest(features, self.features).rows[:, 0].tolist()]


def lookalike_groups(
    flagged: Tensor, known: Tensor, threshold: float = _GROUP_THRESHOLD
) -> list[np.ndarray]:
    """Groups of unit rows that lie in one direction from the known images, the largest first."""
    if len(flagged) < _MIN_GROUP_SIZE:
        return []
    labels = average_linkage(F.normalize(flagged - _centre(flagged, known)), threshold)
    groups = [rows.numpy() for rows in rows_by_group(labels) if len(rows) >= _MIN_GROUP_SIZE]
    groups.sort(key=lambda rows: (-len(rows), rows[0]))
    return groups[:_MAX_GROUPS]


class Grouper:
    """Clusters the flagged images that scored highest, and assigns any other to those groups.

    Groups are numbered from 1, the largest first.
    """

    def __init__(self, highest: Tensor, known: Tensor, threshold: float = _GROUP_THRESHOLD) -> None:
        if not len(highest):
            highest = known[:0]  # An empty tensor may lack the width.
        self._highest, self._threshold = highest, threshold
        self._groups = lookalike_groups(highest, known, threshold)
        self._centre = _centre(highest, known)
        self._directions = F.normalize(highest - self._centre)
        self._numbers = torch.zeros(len(highest), dtype=torch.long)  # 0 for no group
        for number, rows in enumerate(self._groups, 1):
            self._numbers[rows] = number

    def members(self) -> dict[int, Tensor]:
        """The features of each group's highest images, by its number."""
        return {number: self._highest[rows] for number, rows in enumerate(self._groups, 1)}

    def __call__(self, features: Tensor) -> list[int | None]:
        if not self._groups or not len(features):
            return [None] * len(features)
        directions = F.normalize(F.normalize(features) - self._centre)
        # The product with a group's mean is the mean cosine to its members.
        means = torch.stack([self._directions[rows].mean(0) for rows in self._groups])
        best = nearest(directions, means)
        numbers = torch.where(best.similarity >= self._threshold, best.rows + 1, 0)
        # An image that was clustered keeps that result, so that the table agrees with the report.
        same = nearest(directions, self._directions)
        numbers = torch.where(same.similarity > _SAME_IMAGE, self._numbers[same.rows], numbers)
        return [number or None for number in numbers[:, 0].tolist()]


def _centre(flagged: Tensor, known: Tensor) -> Tensor:
    return (known if len(known) else flagged).mean(0)
