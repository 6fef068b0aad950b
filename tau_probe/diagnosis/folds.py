"""What the known images teach, fitted once for each hold-out."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.clusters import cluster_centres
from tau_probe.detect.batches import Batch
from tau_probe.detect.classifier import Classifier, with_logits
from tau_probe.detect.cross_fit import fit_parts
from tau_probe.detect.scorers import Auto, Scorer
from tau_probe.detect.scorers.joined_features import JoinedFeatures, inner_output
from tau_probe.detect.scorers.whitening import Whitening
from tau_probe.detect.splits import Split
from .known_images import KnownImages

_MAX_REFERENCES = 1000  # fitted images that a pool is compared with: a bound on time
_SHRINKAGE = 0.7  # Anything from 0.6 to 0.9 does as well.


class Fold:
    """`auto`, a classifier and a whitened space, none of which has seen the images `held`.

    Attributes:
        references: A sample of the fitted images, as `embed` gives them.
        kinds: The class or cluster of each reference.
        directions: The references' mean direction for each kind.
    """

    def __init__(self, known: KnownImages, split: Split, scorer: Scorer) -> None:
        self.held = known.fitting.take(split.held)
        self.held_rows = split.held
        self.scorer = copy.deepcopy(scorer)
        self.classifier = Classifier() if known.classes else None
        with torch.enable_grad():
            fit_parts({"auto": self.scorer}, self.classifier, known.fitting.take(split.fitted))

        rows = known.fitting.sample(_MAX_REFERENCES, among=split.fitted)
        self._joined, self._whitening = JoinedFeatures(inner_output(known.fitting)), Whitening()
        self._joined.fit(known.fitting, rows)
        self.kinds = known.kinds[rows]
        numbers = self.kinds.unique(return_inverse=True)[1]
        self._whitening.fit(self._joined(known.fitting, rows), numbers, _SHRINKAGE)
        # The precision is I - R'R, and R's rows are orthogonal, so its root is I - S'S.
        reduction = self._whitening.reduction
        lengths = reduction.square().sum(1, keepdim=True)
        self._root = reduction / (1 + (1 - lengths).clamp(min=0).sqrt()).sqrt()
        self.references = self.embed(known.fitting.take(rows))
        self.directions = cluster_centres(self.references, self.kinds, int(known.kinds.max()) + 1)

    def with_logits(self, batch: Batch) -> Batch:
        return with_logits(self.classifier, batch.outputs)

    def score(self, batch: Batch) -> Tensor:
        score: Tensor = self.scorer(self.with_logits(batch))
        return score

    def probabilities(self, batch: Batch) -> Tensor:
        """[images, classes]"""
        if self.classifier is None:
            return batch.features[:, :0]
        return self.classifier.probabilities(self.with_logits(batch).class_logits)

    def whiten(self, batch: Batch) -> Tensor:
        """Centred, and whitened by the covariance within classes."""
        centred = F.normalize(self._joined(batch)) - self._whitening.centre
        return centred - centred @ self._root.T @ self._root

    def embed(self, batch: Batch) -> Tensor:
        """`whiten`, at unit length."""
        return F.normalize(self.whiten(batch))


def fit_folds(known: KnownImages) -> list[Fold]:
    """Their scorers and classifiers share one scale, which all the held-out images set."""
    scorer = Auto().prepared(known.fitting)
    fitted = [Fold(known, split, scorer) for split in known.splits]
    batches = [fold.with_logits(fold.held) for fold in fitted]
    measures = torch.cat([f.scorer.measure(b) for f, b in zip(fitted, batches, strict=True)])
    held = known.fitting.take(known.held)
    for fold in fitted:
        fold.scorer.tune(held, measures, None)
        if fold.classifier is not None and held.classes > 1:
            logits = torch.cat([batch.class_logits for batch in batches])
            fold.classifier.fit_temperature(logits, held.targets)
    return fitted
