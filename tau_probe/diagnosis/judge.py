"""Verdicts on a pool's images, from what a sample of that pool shows."""

from typing import NamedTuple

import torch
from torch import Tensor

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.kept_name import served_per_image
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.detector import Detector
from tau_probe.detect.pool_tally import chance_of_as_many
from tau_probe.detect.splits import find_groups
from .degradation import causes_in
from .folds import DISTINCT, fit_folds, separation
from .known_images import KnownImages
from .novelty import Mixture, PoolNovelty
from .shift import Displacement
from .shifted_novelty import ShiftedNovelty

# Evidence of a shift, chosen on cells, waste and office products. Clarity is a `Match`'s cosine as
# a share of known images'. New classes from the same camera reach an agreement of about 0.3, and
# images from another domain a clarity of about 0.3.
_AGREEMENT, _CLARITY = 0.4, 0.55
_LEAST_CLARITY = 0.33  # enough if the pixels show a cause too
# New classes seldom line up with most of several distinct ones. There, the median class's clarity
# makes up for agreement, as in a change of style, which moves each class its own way.
_CLARITY_AND_AGREEMENT, _SEVERAL = 0.45, 4
_MIN_SHIFTED = 6  # three images of each of two classes
_MIN_POOL = 12  # Fewer teach nothing, and smoothing would only dilute a lone outlier.
_BY_CHANCE = 0.01


class Verdicts(NamedTuple):
    """One entry for each image."""

    novelty: Tensor
    p_value: Tensor
    is_flagged: Tensor
    is_shifted: Tensor
    is_moved: Tensor  # whether it has the shift's look, be it of a known class or a new one
    probabilities: Tensor  # without that look, [images, classes]
    label: Tensor  # the class that the image and its neighbours then point to


class Judge:
    """`sample` is in the pool's order, and `own_p_value` is what the probe gave it.

    Attributes:
        uses_pool: False if novelty and the p-value are the probe's own, image by image.
        shifted: Whether there is a shift, or None if that cannot be told.
        causes: What a shift consists of, as in `Diagnosis`.
        suspected: The same for the flagged images, where no shift could be shown.
        independent: The share of the sample that counts as independent units.
        stands_for: How many images each one stands for. It is above 1 in a service's kept folder,
            which holds every false alarm of a much larger pool.
    """

    def __init__(
        self,
        detector: Detector,
        known: KnownImages,
        sample: Embeddings,
        own_p_value: Tensor,
        preprocessing: Preprocessing,
    ) -> None:
        self._calibration, self._known = detector.calibration, known
        self._novelty: PoolNovelty | None = None
        self._shift: ShiftedNovelty | None = None
        # Pooled features miss the small defects that such a probe is there to find.
        self.uses_pool = bool(known.splits) and not detector.model.locates
        self.uses_pool &= len(sample) >= _MIN_POOL
        self._knows_classes = len(known.classes) > 1 and self.uses_pool
        self.shifted: bool | None = False
        self.causes: list[str] | None = None
        self.suspected: list[str] = []
        self.independent = 1.0
        self.stands_for = served_per_image(sample.paths)
        if not len(sample):
            return
        images = FittingSet(sample.outputs, torch.zeros(len(sample), dtype=torch.long), 0)
        units = find_groups(images, sample.rows).leaders
        self.independent = len(units.unique()) / len(units)
        self._folds = fit_folds(known, detector.model) if known.splits else []
        p_value = own_p_value
        if self.uses_pool:
            mixtures = [Mixture(fold, known, images, units) for fold in self._folds]
            self._novelty = PoolNovelty(mixtures, self._sources())
            p_value = self._novelty(images)[1]
        flagged = self._calibration.flags(p_value)
        if self.exceeds_chance(p_value[flagged], len(sample)):
            self.shifted = self._find_shift(sample, flagged, preprocessing)

    def __call__(self, batch: Batch, own_score: Tensor, own_p_value: Tensor) -> Verdicts:
        novelty, p_value = self._novelty(batch) if self._novelty else (own_score, own_p_value)
        flagged = self._calibration.flags(p_value)
        if self._shift is None:
            none = torch.zeros_like(flagged)
            return Verdicts(novelty, p_value, flagged, none, none, torch.empty(0), torch.empty(0))
        found = self._shift(batch)
        is_moved = flagged & found.is_moved
        is_shifted = flagged & (found.novelty <= 0)
        if self.uses_pool:  # Whichever look an image has, it is new only if it is so in both.
            novelty = torch.where(flagged, found.novelty, novelty.minimum(found.novelty))
        return Verdicts(
            novelty, p_value, flagged, is_shifted, is_moved, found.probabilities, found.label
        )

    @property
    def may_miss_new(self) -> bool:
        """Whether there is a shift, and the known kinds are so alike that new ones hide in it."""
        return self._shift is not None and not self._shift.is_distinct

    def without_shift(self, batch: Batch, is_moved: Tensor) -> Tensor:
        """The pooled features, with the shift undone in those that have it."""
        if self._shift is None:
            return batch.features
        undone = self._shift.displacement.undone(batch)
        return torch.where(is_moved[:, None], undone.features, batch.features)

    def false_alarms(self) -> Tensor:
        """The features of the held-out images that it would flag."""
        features = self._known.images.features
        if self._novelty is None:
            return features[:0]
        flagged = self._calibration.flags(self._novelty.held_p_values())
        return features[self._known.held[flagged]]

    def exceeds_chance(self, p_values: Tensor, pool: int, rivals: int | None = None) -> bool:
        """Whether a pool of that many known images would seldom give this set of flagged ones.

        For a group, `rivals` is how many of `false_alarms` fall in it too.
        """
        if not len(p_values):
            return False
        units, known = self._calibration.units, self._known
        if self.uses_pool:
            units = len(known.units[known.held].unique())
        # Each test is a count of pool images, and the rank among held-out ones that they beat.
        tests = [
            (int((p_values <= limit).sum()), max(round(float(limit) * (units + 1)), 1))
            for limit in (p_values.median(), p_values.max())
        ]
        if rivals is not None and self.uses_pool:
            tests.append((len(p_values), rivals + 1))
        share, pool = self.independent, round(pool * self.stands_for)
        return any(
            chance_of_as_many(round(count * share), round(pool * share), rank, units) < _BY_CHANCE
            for count, rank in tests
        )

    def _sources(self) -> list[Tensor]:
        """If the probe holds its rate for each camera, so does the diagnosis."""
        if not self._calibration.source_sizes:
            return []
        sources = self._known.sources[self._known.held]
        masks = [sources == source for source in sources.unique()]
        return [mask for mask in masks if mask.sum() >= self._calibration.images_needed]

    def _find_shift(
        self, sample: Embeddings, is_flagged: Tensor, preprocessing: Preprocessing
    ) -> bool | None:
        known, flagged = self._known, sample[is_flagged]
        if not self._folds or len(flagged) < _MIN_SHIFTED:
            return None
        by_chance = self._calibration.alpha * len(sample) * self.stands_for
        displacement = Displacement(known, self._folds[0], Batch(flagged.outputs), by_chance)
        match, otherwise = displacement.match(), False if self._knows_classes else None
        usual = separation(self._folds)
        clarity, is_distinct = match.cosine / usual if match else 0, usual >= DISTINCT
        if match and match.agreement < _AGREEMENT:
            together = match.median_cosine / usual + match.agreement
            is_restyled = is_distinct and len(known.classes) >= _SEVERAL
            if not (is_restyled and together >= _CLARITY_AND_AGREEMENT):
                return False
        if not match or clarity < _LEAST_CLARITY:
            # They may still be one class under a shift, or too degraded to show any class.
            self.suspected = causes_in(known.images.rows, flagged.rows, preprocessing) or []
            return otherwise
        typical = flagged.rows[torch.cat(list(match.typical.values()))]
        same_kinds = torch.isin(known.kinds, torch.tensor(list(match.typical)))
        causes = causes_in(known.images.rows[same_kinds], typical, preprocessing)
        # Where clusters stand in for classes, a defect that many images share looks like a shift.
        if not causes and not (self._knows_classes and (is_distinct or clarity >= _CLARITY)):
            return otherwise
        displacement.refine(match)
        self.causes = causes
        self._shift = ShiftedNovelty(displacement, self._folds, known, Batch(sample.outputs))
        return True
