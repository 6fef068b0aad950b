"""How new an image is, and of which class, once a shift has been undone."""

from typing import NamedTuple

import torch
from torch import Tensor

from tau_probe.detect.batches import Batch
from .folds import Fold
from .graph import Links
from .shift import Displacement, links_among

_LIMIT = 1.7


class Undone(NamedTuple):
    novelty: Tensor  # above 0 for a new image
    is_moved: Tensor  # whether undoing the shift makes the image more familiar
    probabilities: Tensor  # [images, classes]
    label: Tensor


class ShiftedNovelty:
    def __init__(self, displacement: Displacement, folds: list[Fold], flagged: Batch) -> None:
        self.displacement, self._folds = displacement, folds
        held = torch.cat([fold.score(fold.held) for fold in folds])
        self._mean, self._spread = held.mean(), held.std().clamp(min=1e-4)
        undone = displacement.undone(flagged)
        self._members = folds[0].embed(undone)
        self._smoothed = links_among(self._members).smooth(self._measures(undone))

    def __call__(self, batch: Batch) -> Undone:
        undone = self.displacement.undone(batch)
        cosines = self._folds[0].embed(undone) @ self._members.T
        # A member's nearest is itself.
        links = Links(cosines.scatter(1, cosines.argmax(1, keepdim=True), -torch.inf))
        own = self._measures(undone)
        smoothed = links.blend(own, self._smoothed)
        is_moved = own[:, 0] < self._score(batch)
        novelty = smoothed[:, 0] - _LIMIT
        label = smoothed[:, 1:].argmax(1) if own.shape[1] > 1 else torch.empty(0)
        return Undone(novelty, is_moved, own[:, 1:], label)

    def _score(self, batch: Batch) -> Tensor:
        """`auto`, in standard deviations of the held-out images'."""
        scores = torch.stack([fold.score(batch) for fold in self._folds])
        return (scores.mean(0) - self._mean) / self._spread

    def _measures(self, undone: Batch) -> Tensor:
        """The score, and then each class's probability."""
        probabilities = torch.stack([fold.probabilities(undone) for fold in self._folds])
        return torch.cat([self._score(undone)[:, None], probabilities.mean(0)], 1)
