"""The known images that a probe keeps, and which of them may stand beside a pool as a control."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from tau_probe.core.clusters import stand_in_classes
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.classifier import with_logits
from tau_probe.detect.detector import Detector
from tau_probe.detect.model import Model
from tau_probe.detect.scorers.joined_features import inner_output
from tau_probe.detect.splits import Split, find_groups, folds, randomly_sampled

_FOLDS = 3  # The whole pool is scored once for each.
_MAX_HELD = 500  # of each fold: a bound on time
_MIN_FITTED = 4
_IMAGES_PER_CLUSTER = 20  # enough to estimate a cluster's mean
_MAX_CLUSTERS = 8


@dataclass(frozen=True)
class KnownImages:
    """It holds no image if the probe keeps none.

    Attributes:
        images: With only the outputs that a diagnosis reads.
        fitting: The same rows, numbered by `classes`.
        kinds: Each row's class. With fewer than two classes, its k-means cluster.
        sources: The batch that each row came in.
        units: Rows with one number, such as a clip's frames, are not independent.
        splits: They hold out whole groups of randomly sampled rows. Empty if those are too few.
    """

    images: Embeddings
    junk: Embeddings
    classes: list[str]
    fitting: FittingSet
    kinds: Tensor
    sources: Tensor
    units: Tensor
    splits: list[Split]

    @classmethod
    def of(cls, detector: Detector) -> "KnownImages":
        model, kept = detector.model, detector.model.fitted_images
        every = Embeddings.concatenate([kept.sample, kept.calibration])
        sources = torch.cat([kept.sources, torch.zeros(len(kept.calibration), dtype=torch.long)])
        may_calibrate = randomly_sampled(every.picked)
        if model.trained_on or len(kept.calibration):
            # The backbone has seen the first images, or the user has chosen others in their place.
            may_calibrate[: len(kept.sample)] &= kept.sources > 0
        labels = _with_guesses(model, every)
        inner = inner_output(Batch({n: v for n, v in every.outputs.items() if n in model.widths}))
        extras = {inner: every.extras[inner]} if inner else {}
        every = Embeddings.of(every.features, every.rows.replace(label=labels), extras)

        is_junk = torch.tensor([label == JUNK for label in labels], dtype=torch.bool)
        images, may_calibrate = every[~is_junk], may_calibrate[~is_junk]
        classes = sorted(set(filter(None, images.labels)))
        targets = images.rows.class_numbers()
        fitting = FittingSet(images.outputs, targets, len(classes), model.seed)
        kinds, units, splits = targets, torch.arange(len(images)), []
        if len(images) > _MIN_FITTED:
            groups = find_groups(fitting, images.rows)
            kinds = targets if len(classes) > 1 else _clusters(images.features)
            units = groups.leaders
            for fitted, held in folds(fitting, may_calibrate, groups, _FOLDS):
                held = held[(may_calibrate & groups.distinct)[held]]
                held = held[torch.randperm(len(held), generator=fitting.generator())[:_MAX_HELD]]
                if len(held) and len(fitted) >= _MIN_FITTED:
                    splits.append(Split(fitted, held.sort().values))
        if sum(len(split.held) for split in splits) < detector.calibration.images_needed:
            splits = []
        junk, sources = every[is_junk], sources[~is_junk]
        return cls(images, junk, classes, fitting, kinds, sources, units, splits)

    @property
    def held(self) -> Tensor:
        """The held-out rows, fold after fold."""
        return torch.cat([split.held for split in self.splits])


def _with_guesses(model: Model, images: Embeddings) -> list[str | None]:
    """An unlabelled image gets the probe's label, if the probe has classes."""
    if model.classifier is None:
        return [label if label == JUNK else None for label in images.labels]
    if all(images.labels):
        return images.labels
    classifier = copy.deepcopy(model.classifier).cpu()
    guesses = classifier.label_logits(with_logits(classifier, images.outputs))
    pairs = zip(images.labels, guesses.argmax(1).tolist(), strict=True)
    return [label or model.classes[guess] for label, guess in pairs]


def _clusters(features: Tensor) -> Tensor:
    count = min(max(len(features) // _IMAGES_PER_CLUSTER, 2), _MAX_CLUSTERS)
    return stand_in_classes(features, count).labels
