"""How new an image is, and of which class, once a shift has been undone."""

from typing import NamedTuple

import torch
from torch import Tensor

from tau_probe.core.linear_algebra import centred_on
from tau_probe.detect.batches import Batch
from tau_probe.detect.scorers.whitening import Whitening
from .folds import DISTINCT, Fold, separation
from .graph import Links
from .known_images import KnownImages
from .shift import Displacement

# The limit between shifted and new, in standard deviations of the held-out images' scores. The more
# distinct the classes are, the farther out a new one lies. It is fitted to cells and waste, with a
# separation near 0.3, and to office products, near 0.55.
_BASE_LIMIT, _LIMIT_PER_SEPARATION = 1.0, 2.25
# What is left of a strong shift raises every score, so the limit also keeps this far above the
# median of the images below it.
_MARGIN = 0.75
_FIRST_QUANTILE = 0.2  # That search starts low, as most of a pool may be new.
_ROUNDS = 10
_COSINE_WEIGHT, _NEUTRAL_CLARITY, _SHRINKAGE = 3.0, 0.52, 0.7
_SHARE_IF_DISTINCT = 0.8  # the neighbours' part of a smoothed value


class Undone(NamedTuple):
    novelty: Tensor  # above 0 for a new image
    is_moved: Tensor  # whether undoing the shift makes the image more familiar
    probabilities: Tensor  # [images, classes]
    label: Tensor


class ShiftedNovelty:
    """`auto` and the classifier on images without the shift, smoothed over the pool's `sample`.

    Distinct classes show in the pooled features, which a camera moves less than the inner layers.
    Neighbours are then found there, and are trusted more.
    """

    def __init__(
        self, displacement: Displacement, folds: list[Fold], known: KnownImages, sample: Batch
    ) -> None:
        self.displacement, self._folds = displacement, folds
        self._centred, self._whitening = centred_on(known.images.features), Whitening()
        self._whitening.fit(known.images.features, known.kinds, _SHRINKAGE)
        self._classes, self._separation = len(known.classes), separation(folds)
        self.is_distinct = self._separation >= DISTINCT
        held = torch.cat([fold.score(fold.held) for fold in folds])
        self._mean, self._spread = held.mean(), held.std().clamp(min=1e-4)
        undone = displacement.undone(sample)
        self._members = self._embed(undone)
        self._smoothed = self._links(undone).smooth(self._measures(undone))

        scores = self._smoothed[:, 0]
        usual = scores.quantile(_FIRST_QUANTILE)
        for _ in range(_ROUNDS):
            usual = scores[scores <= usual + _MARGIN].median()
        lowest = _BASE_LIMIT + _LIMIT_PER_SEPARATION * self._separation
        self._limit = max(float(usual) + _MARGIN, lowest)

    def __call__(self, batch: Batch) -> Undone:
        undone = self.displacement.undone(batch)
        own = self._measures(undone)
        smoothed = self._links(undone).blend(own, self._smoothed)
        is_moved = own[:, 0] < self._score(batch)
        classes = slice(1, 1 + self._classes)
        label = smoothed[:, classes].argmax(1) if self._classes > 1 else torch.empty(0)
        return Undone(self._novelty(smoothed) - self._limit, is_moved, own[:, classes], label)

    def _novelty(self, smoothed: Tensor) -> Tensor:
        if not self.is_distinct:
            return smoothed[:, 0]
        # An image and its neighbours that all point to one distinct class are seldom new.
        cosine = smoothed[:, -len(self._whitening.directions) :].amax(1)
        return smoothed[:, 0] - _COSINE_WEIGHT * (cosine - _NEUTRAL_CLARITY * self._separation)

    def _embed(self, undone: Batch) -> Tensor:
        return self._centred(undone.features) if self.is_distinct else self._folds[0].embed(undone)

    def _links(self, undone: Batch) -> Links:
        cosines = self._embed(undone) @ self._members.T
        # A member's nearest is itself. An image outside the sample loses its nearest too.
        cosines.scatter_(1, cosines.argmax(1, keepdim=True), -torch.inf)
        return Links(cosines, _SHARE_IF_DISTINCT) if self.is_distinct else Links(cosines)

    def _score(self, batch: Batch) -> Tensor:
        """`auto`, in standard deviations of the held-out images'."""
        scores = torch.stack([fold.score(batch) for fold in self._folds])
        return (scores.mean(0) - self._mean) / self._spread

    def _measures(self, undone: Batch) -> Tensor:
        """The score, each class's probability, and the pooled features' cosine to each kind."""
        probabilities = torch.stack([fold.probabilities(undone) for fold in self._folds])
        lengths, products = self._whitening(undone.features)
        cosines = products / (lengths * self._whitening.mean_lengths).sqrt().clamp(min=1e-12)
        return torch.cat([self._score(undone)[:, None], probabilities.mean(0), cosines], 1)
