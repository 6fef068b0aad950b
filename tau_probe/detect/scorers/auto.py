"""The default scorer, `auto`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tau_probe.detect.batches import Batch, FittingSet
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
_SMALL_CLASS = 0.5  # of the size of the median image's class
_SHARPNESS = 10.0  # turns ridge outputs, which run from 0 to 1, into logits
_PRIOR_IMAGES = 3  # A small class's allowance starts from the mean of all, with this weight.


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


def small_classes(known: FittingSet) -> list[int]:
    sizes = known.targets.bincount()
    return (sizes < _SMALL_CLASS * sizes[known.targets].median()).nonzero()[:, 0].tolist()


class Auto(ComponentScorer):
    """`auto`: sum w_i max(s_i, -2), over component scores s_i that are standardised out of fold.

    Most components come from one ridge regression on the features and the backbone's inner layers.
    With four or more classes, the weights w are learned by leave-one-class-out validation.

    A small class is covered thinly, so its new images score high. What they score above the others
    out of fold is taken off, as far as an image seems to be of that class.

    Args:
        signs: The names of the components. Fitting sets this argument and the others.
        inner: The backbone output that is joined to the features.
        clusters: How many k-means clusters stand in for classes.
        rehearsed: Whether the weights were learned by leave-one-class-out.
        small: The indices of the small classes.

    Examples:
        >>> detector = Detector(scorers.Auto()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    wants = ("layers",)
    tunes = True

    weights: Tensor
    allowances: Tensor

    def __init__(
        self,
        signs: Iterable[str] = (),
        inner: str | None = None,
        clusters: int = 0,
        rehearsed: bool = False,
        small: Iterable[int] = (),
    ) -> None:
        super().__init__(signs, inner, clusters)
        self.rehearsed, self.small = rehearsed, list(small)
        self.register_buffer("weights", torch.ones(len(self.signs)))
        if self.small:
            self.register_buffer("allowances", torch.zeros(len(self.small)))

    def prepared(self, known: FittingSet) -> "Auto":
        weights, clusters = default_components(known)
        inner = inner_output(known)
        learned = {}
        if known.classes >= MIN_CLASSES and len(weights) > 1:
            # Energy needs the classifier, which is not refitted without each class.
            defaults = {name: weight for name, weight in weights.items() if name != "energy"}
            learned = leave_one_class_out_weights(known, defaults, inner)
        small = small_classes(known) if len(weights) > 1 else []
        auto = Auto(list(weights), inner, clusters, rehearsed=bool(learned), small=small)
        auto.weights = torch.tensor(list((weights | learned).values()))
        return auto

    def measure(self, batch: Batch) -> Tensor:
        """The component scores, and then the probability of each small class."""
        components = super().measure(batch)
        if not self.small:
            return components
        probabilities = (_SHARPNESS * self.ridge.predictions(batch)).softmax(1)
        return torch.cat([components, probabilities[:, self.small]], 1)

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        super().tune(held_out, measures[..., : len(self.signs)], view_measures)
        members = (held_out.targets[:, None] == torch.tensor(self.small)).to(measures)
        in_small = members.sum(1) > 0
        if in_small.any() and not in_small.all():
            scores = self._weighted(measures)
            excess = scores - scores[~in_small].mean()
            totals = excess @ members + _PRIOR_IMAGES * excess[in_small].mean()
            self.allowances = (totals / (members.sum(0) + _PRIOR_IMAGES)).clamp(min=0)

    def combine(self, measures: Tensor) -> Tensor:
        if not self.small:
            return self._weighted(measures)
        return self._weighted(measures) - measures[..., len(self.signs) :] @ self.allowances

    def _weighted(self, measures: Tensor) -> Tensor:
        return (self.standardised(measures[..., : len(self.signs)]) * self.weights).sum(-1)

    def summary(self) -> str:
        how = "weights from leave-one-class-out" if self.rehearsed else "default weights"
        return self.described(self.weights, how)
