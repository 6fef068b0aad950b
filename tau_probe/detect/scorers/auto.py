"""The default scorer, `auto`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tau_probe.detect.batches import FittingSet
from .base import MIN_HELD_OUT
from .components import ComponentScorer
from .joined_features import inner_output
from .leave_one_class_out import MIN_CLASSES, leave_one_class_out_weights

# The default weights, by the components' stored names. They were chosen on the image sets of
# docs/benchmarks/detection.md, with other seeds than it reports.
_WITH_CLASSES = {
    "leverage": 1.2,
    "claim": 0.3,
    "misfit": 1.0,
    "cosine": 1.0,
    "nearest": 0.3,
    "residual": 0.3,
    "energy": 1.2,
}
_WITH_CLUSTERS = {"leverage": 1.5, "claim": 0.5, "cosine": 1.0, "neighbours": 1.5}
_WITH_NEITHER = {"leverage": 1.0, "neighbours": 1.0}
# With fewer images a class, known images are as far from one-hot as new ones, so that component's
# weight is scaled down.
_IMAGES_FOR_ONE_HOT = 30
_IMAGES_PER_CLUSTER = 20  # enough to estimate a cluster's mean
_MAX_CLUSTERS = 12


def default_components(known: FittingSet) -> tuple[dict[str, float], int]:
    """The components that suit this data, with their weights, and how many clusters to find."""
    if len(known) - known.classes < MIN_HELD_OUT:
        # Too few images can be held out to put several components on one scale.
        only = "cosine" if known.classes > 2 else "nearest"
        return {only: 1.0}, 0
    if known.classes > 1:
        share = min(len(known) / known.classes / _IMAGES_FOR_ONE_HOT, 1)
        return _WITH_CLASSES | {"misfit": share * _WITH_CLASSES["misfit"]}, 0
    clusters = min(len(known) // _IMAGES_PER_CLUSTER, _MAX_CLUSTERS)
    if clusters > 1:
        return _WITH_CLUSTERS, clusters
    return _WITH_NEITHER, 0


class Auto(ComponentScorer):
    """`auto`: sum w_i max(s_i, -2), over component scores s_i that are standardised out of fold.

    Most components come from one ridge regression on the features and the backbone's inner layers.
    With four or more classes, the weights w are learned by leave-one-class-out validation.

    Args:
        signs: The names of the components. Fitting sets this argument and the others.
        inner: The backbone output that is joined to the features.
        clusters: How many k-means clusters stand in for classes.
        rehearsed: Whether the weights were learned by leave-one-class-out.

    Examples:
        >>> detector = Detector(scorers.Auto()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    wants = ("layers",)
    tunes = True

    weights: Tensor

    def __init__(
        self,
        signs: Iterable[str] = (),
        inner: str | None = None,
        clusters: int = 0,
        rehearsed: bool = False,
    ) -> None:
        super().__init__(signs, inner, clusters)
        self.rehearsed = rehearsed
        self.register_buffer("weights", torch.ones(len(self.signs)))

    def prepared(self, known: FittingSet) -> "Auto":
        weights, clusters = default_components(known)
        inner = inner_output(known)
        learned = {}
        if known.classes >= MIN_CLASSES and len(weights) > 1:
            # Energy needs the classifier, which is not refitted without each class.
            defaults = {name: weight for name, weight in weights.items() if name != "energy"}
            learned = leave_one_class_out_weights(known, defaults, inner)
        auto = Auto(list(weights), inner, clusters, rehearsed=bool(learned))
        auto.weights = torch.tensor(list((weights | learned).values()))
        return auto

    def combine(self, measures: Tensor) -> Tensor:
        return (self.standardised(measures) * self.weights).sum(-1)

    def summary(self) -> str:
        how = "weights from leave-one-class-out" if self.rehearsed else "default weights"
        return self.described(self.weights, how)
