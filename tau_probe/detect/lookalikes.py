"""Each image's nearest known image, and the groups that unfamiliar images form.

`score`, `diagnose` and `select` all take their groups from `Grouper`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.clusters import average_linkage, kmeans, medoids
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.linear_algebra import centred_on
from tau_probe.core.neighbours import nearest
from tau_probe.core.ranks import rows_by_group

MAX_CLUSTERED = 2000  # images to give a Grouper: a bound on time and memory
# The least mean cosine within a group, around the known images. Unrelated images are near 0. It is
# loose, so that a class stays in one piece.
_MIN_COSINE = 0.1
# A group is cut in two if the halves are this much tighter than they are close to each other.
_MIN_SEPARATION = 0.2
_MIN_HALF = 8  # Fewer images can be tight by chance.
_MIN_SIZE = 3
_KMEANS_ROUNDS = 10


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


class Grouper:
    """Clusters a sample of unfamiliar images, and then gives any image its group.

    A group lies in one direction from the known images. Groups are numbered from 1, the largest in
    the sample first, and 0 is no group. The work is done on the CPU.
    """

    def __init__(self, sample: Tensor, known: Tensor) -> None:
        sample, known = sample.cpu(), known.cpu()
        self._means = sample.new_empty(0, sample.shape[1])  # of each group's directions
        if len(sample) < _MIN_SIZE:
            return
        self._centred = centred_on(known if len(known) else sample)
        unit = self._centred(sample)
        clusters = rows_by_group(average_linkage(unit, _MIN_COSINE))
        parts = [part for rows in clusters for part in _parts(unit[rows])]
        self._means = torch.stack([part.mean(0) for part in parts])
        sizes = self(sample).bincount(minlength=len(parts) + 1)[1:]
        order = sizes.argsort(descending=True, stable=True)
        self._means = self._means[order[sizes[order] >= _MIN_SIZE]]

    def __len__(self) -> int:
        return len(self._means)

    def __call__(self, features: Tensor) -> Tensor:
        """Each image's group."""
        if not len(self) or not len(features):
            return torch.zeros(len(features), dtype=torch.long)
        found = nearest(features, F.normalize(self._means), 1, lambda x: self._centred(x.cpu()))
        best = found.rows[:, 0]
        # The product with a group's mean is the mean cosine to its members.
        is_near = found.similarity[:, 0] * self._means.norm(dim=1)[best] >= _MIN_COSINE
        return torch.where(is_near, best + 1, 0)

    def closeness(self, features: Tensor, group: int) -> Tensor:
        """Each image's mean cosine to the members of a group."""
        return self._centred(features.cpu()) @ self._means[group - 1]


def _parts(unit: Tensor) -> Iterator[Tensor]:
    """A cluster, or the distinct kinds in it.

    Images that are far from every known one share a direction, whatever they show, so average
    linkage joins them.
    """
    if len(unit) >= 2 * _MIN_HALF:
        around_own = F.normalize(unit - unit.mean(0))
        labels = kmeans(around_own, medoids(around_own, 2), _KMEANS_ROUNDS).labels
        halves = [unit[rows] for rows in rows_by_group(labels)]
        if len(halves) == 2 and min(map(len, halves)) >= _MIN_HALF:
            between = float(halves[0].mean(0) @ halves[1].mean(0))
            within = sum(map(_mean_cosine, halves)) / 2
            if within - between > _MIN_SEPARATION * (1 - between) + 1e-4:
                for half in halves:
                    yield from _parts(half)
                return
    yield unit


def _mean_cosine(unit: Tensor) -> float:
    """Between two different rows."""
    count = len(unit)
    return float(unit.sum(0).square().sum() - count) / (count * (count - 1))
