"""`auto`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tau_probe.detect.batches import FittingSet
from .components import MIN_HELD_OUT, Evidence
from .joined_features import inner_output
from .leave_one_class_out import MIN_CLASSES, rehearsed_weights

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
_IMAGES_FOR_MISFIT = 30  # With fewer a class, known images are as far from one-hot as new ones.
_IMAGES_A_CLUSTER, _MAX_CLUSTERS = 20, 12


def starting_point(known: FittingSet) -> tuple[dict[str, float], int]:
    """The signs that suit this data with their usual weights, and how many clusters to find."""
    if len(known) - known.classes < MIN_HELD_OUT:
        # Too few images can be held out to put several signs on one scale.
        return {"cosine" if known.classes > 2 else "nearest": 1.0}, 0
    if known.classes > 1:
        trust = min(len(known) / known.classes / _IMAGES_FOR_MISFIT, 1)
        return _WITH_CLASSES | {"misfit": trust * _WITH_CLASSES["misfit"]}, 0
    clusters = min(len(known) // _IMAGES_A_CLUSTER, _MAX_CLUSTERS)
    return (_WITH_CLUSTERS, clusters) if clusters > 1 else (_WITH_NEITHER, 0)


class Auto(Evidence):
    """`auto`: sum w_i max(s_i, -2), over signs s_i of novelty that are standardised out of fold.

    Most signs come from one ridge regression on the features and the backbone's inner layers. With
    four or more classes, the weights w are learned by leaving each class out in turn.

    Args:
        signs: Set by fitting, as are `inner`, `clusters` and `rehearsed`.

    Examples:
        >>> detector = Detector(scorers.Auto()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    wants = ("layers", "stages")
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
        (weights, clusters), inner = starting_point(known), inner_output(known)
        learned = {}
        if known.classes >= MIN_CLASSES and len(weights) > 1:
            # Energy needs the classifier, which is not refitted without each class.
            usual = {name: weight for name, weight in weights.items() if name != "energy"}
            learned = rehearsed_weights(known, usual, inner)
        auto = Auto(weights, inner, clusters, bool(learned))
        auto.weights = torch.tensor(list((weights | learned).values()))
        return auto

    def combine(self, measures: Tensor) -> Tensor:
        return (self.standardised(measures) * self.weights).sum(-1)

    def summary(self) -> str:
        how = "weighed by leaving classes out" if self.rehearsed else "the usual weights"
        return self.described(self.weights, how)
