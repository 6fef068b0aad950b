"""Fitting a detector's parts, and gathering the out-of-fold evidence that calibrates it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import require
from tau_probe.core.patches import PATCHES
from .batches import Batch, FittingSet
from .classifier import AnyClassifier, Classifier, ModelHead
from .cross_fit import OutOfFold, cross_fit
from .fitted_images import SortedImages
from .junk import JunkLikeness
from .model_classes import model_classes
from .outliers import suspects
from .patches.samples import with_patches
from .scorers import Scorer
from .splits import folds, grouped


@dataclass
class FittedParts:
    data: SortedImages
    classes: list[str]
    scorers: dict[str, Scorer]
    classifier: AnyClassifier | None
    junk: JunkLikeness | None
    out_of_fold: OutOfFold
    targets: Tensor  # each known row's index into `classes`, or -1
    distinct: Tensor  # False for all but one of a group of near-copies
    strays: Tensor

    @property
    def inputs(self) -> list[str]:
        own = {"features", "logits"} if isinstance(self.classifier, ModelHead) else {"features"}
        return sorted(own.union(*(scorer.inputs for scorer in self.scorers.values())))


def fit_everything(
    unfitted: Mapping[str, Scorer],
    data: SortedImages,
    *,
    own_head: bool,
    names: Sequence[str] | None,
    keep_strays: bool,
    trained_on: bool,
    device: torch.device,
) -> FittedParts:
    """The work is done on `device`, and the parts come back on the CPU."""
    known, classes = data.known, data.classes
    classifier: AnyClassifier | None = Classifier() if classes else None
    targets = known.targets if classes else known.targets - 1
    if own_head:
        classes, classifier = model_classes(data.images, names), ModelHead()
        if data.classes:
            classifier.fitted = torch.tensor([classes.index(name) for name in data.classes])
            targets = classifier.fitted[known.targets]
        else:  # With no labels, the scorers learn the classes that the model predicts.
            classifier.fitted, predicted = known["logits"].argmax(1).unique(return_inverse=True)
            known = replace(known, targets=predicted, classes=len(classifier.fitted))
    known = known.to(device)
    scorers = {name: _prepared(name, scorer, known) for name, scorer in unfitted.items()}
    groups, distinct = grouped(known, data.images.groups)
    first, strays = next(iter(scorers.values())), torch.zeros_like(distinct)
    if not (keep_strays or trained_on or PATCHES in known):
        strays = suspects(first, classifier, known, data.fair & distinct, groups)
    junk = None
    if len(data.junk):
        sources = sorted(n for n in (first.inputs | {"features"}) - {PATCHES} if known[n].ndim == 2)
        junk = JunkLikeness(sources, Batch(data.junk.outputs).to(device))
    needed = not trained_on or junk or any(scorer.tunes for scorer in scorers.values())
    splits = [(fit, held[distinct[held]]) for fit, held in folds(known, data.fair, groups)]
    splits = [(fit, held) for fit, held in with_patches(known, splits) if needed and len(held)]
    found = cross_fit(scorers | ({JUNK: junk} if junk else {}), classifier, known, splits, strays)
    for part in filter(None, (*scorers.values(), classifier, junk)):
        part.cpu()
    if junk is not None:
        found.scores, own = found.scores[:-1], found.scores[-1]
        junk.match(own, found.scores[0])
        found.junk = junk.combine(own)
    return FittedParts(data, classes, scorers, classifier, junk, found, targets, distinct, strays)


def _prepared(name: str, scorer: Scorer, known: FittingSet) -> Scorer:
    require(
        known.classes >= scorer.min_classes,
        f"{name} needs at least {scorer.min_classes} labelled classes, and the data has "
        f"{known.classes}. Add class folders or labels, or use `auto`.",
    )
    return copy.deepcopy(scorer).prepared(known)
