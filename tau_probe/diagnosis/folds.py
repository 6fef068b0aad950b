"""What the known images teach, fitted once for each hold-out."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.clusters import cluster_centres
from tau_probe.detect.batches import CLASS_LOGITS, Batch
from tau_probe.detect.classifier import Classifier, with_logits
from tau_probe.detect.cross_fit import component_scores, fit_parts
from tau_probe.detect.model import Model
from tau_probe.detect.scorers import Auto, Scorer
from tau_probe.detect.scorers.joined_features import JoinedFeatures, inner_output
from tau_probe.detect.scorers.whitening import Whitening
from tau_probe.detect.splits import Split
from .known_images import KnownImages

_MAX_REFERENCES = 1000  # fitted images that a pool is compared with: a bound on time
DISTINCT = 0.43  # a `separation`. Office products have more; cells, waste and flowers have less.
_LEAST_SEPARATION = 0.05  # Others are divided by it.
_SHRINKAGE = 0.7  # Anything from 0.6 to 0.9 does as well.


class Fold:
    """`auto`, a classifier and a whitened space, none of which has seen the images `held`.

    Attributes:
        references: A sample of the fitted images, as `embed` gives them.
        kinds: The class or cluster of each reference.
        own_cosines: Each held-out image's cosine to the direction of its own kind.
        directions: The references' mean direction for each kind.
    """

    def __init__(self, known: KnownImages, split: Split, scorer: Scorer) -> None:
        self.held = known.fitting.take(split.held)
        self.held_rows = split.held
        self.scorer = copy.deepcopy(scorer)
        inner = inner_output(known.fitting)
        self.classifier = Classifier(inner=inner) if len(known.classes) > 1 else None
        fit_parts({"auto": self.scorer}, self.classifier, known.fitting.take(split.fitted))

        rows = known.fitting.sample(_MAX_REFERENCES, among=split.fitted)
        self._joined, self._whitening = JoinedFeatures(inner), Whitening()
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
        cosines = self.embed(self.held) * self.directions[known.kinds[split.held]]
        self.own_cosines = cosines.sum(1)

    def with_logits(self, batch: Batch) -> Batch:
        return with_logits(self.classifier, batch.outputs)

    def score(self, batch: Batch) -> Tensor:
        score: Tensor = self.scorer(self.with_logits(batch))
        return score

    def probabilities(self, batch: Batch) -> Tensor:
        """[images, classes]"""
        if self.classifier is None:
            return batch.features[:, :0]
        return self.classifier.probabilities(self.classifier.label_logits(self.with_logits(batch)))

    def whiten(self, batch: Batch) -> Tensor:
        """Centred, and whitened by the covariance within classes."""
        centred = F.normalize(self._joined(batch)) - self._whitening.centre
        return centred - centred @ self._root.T @ self._root

    def embed(self, batch: Batch) -> Tensor:
        """`whiten`, at unit length."""
        return F.normalize(self.whiten(batch))


def separation(folds: list[Fold]) -> float:
    """How distinct the kinds are, up to 1: the held-out images' mean cosine to their own."""
    return max(float(torch.cat([fold.own_cosines for fold in folds]).mean()), _LEAST_SEPARATION)


def fit_folds(known: KnownImages, model: Model) -> list[Fold]:
    """Their scorers and classifiers share one scale, which all the held-out images set."""
    scorer = model.first_scorer
    # Choosing auto's weights is slow, and the probe has often done it for these very images.
    is_same_task = known.classes == model.classes and len(known.images) == model.summary.images
    if not (type(scorer) is Auto and is_same_task):
        scorer = Auto().prepared(known.fitting)
    fitted = [Fold(known, split, scorer) for split in known.splits]
    found = [component_scores({"auto": f.scorer}, f.classifier, f.held) for f in fitted]
    measures = {name: torch.cat([each[name, view] for each in found]) for name, view in found[0]}
    held = known.fitting.take(known.held)
    for fold in fitted:
        fold.scorer.tune(held, measures["auto"], None)
        if fold.classifier is not None:
            fold.classifier.tune(measures[CLASS_LOGITS], held.targets)
            logits = fold.classifier.combine(measures[CLASS_LOGITS])
            fold.classifier.fit_temperature(logits, held.targets)
    return fitted
