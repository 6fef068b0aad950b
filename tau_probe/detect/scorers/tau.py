"""`tau`."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from tau_probe.core.embeddings import VIEWS
from tau_probe.core.errors import require
from tau_probe.detect.batches import Batch, FittingSet
from .auto import default_components
from .base import MIN_HELD_OUT, Scorer
from .components import ComponentScorer
from .joined_features import inner_output
from .temperature_head import FLOOR, learn_weights

CERTAINTY = "certainty"  # u and the floor, from an encoder trained with its own temperature head
_MAX_IMAGES = 1500  # to train on: a bound on memory and time
# Weight decay for the linear head on the features, and for the weights of the components.
_HEAD_DECAY = 0.01
_COMPONENT_DECAY = 0.1


class EncoderTau(Scorer):
    """`tau` on an encoder that was trained with a temperature head: -u, as that head gives it."""

    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor = floor

    @property
    def inputs(self) -> set[str]:
        return {CERTAINTY}

    def forward(self, batch: Batch) -> Tensor:
        return -batch[CERTAINTY][:, 0]


class Tau(ComponentScorer):
    """`tau`: -u, where the contrastive loss scales an image's cosines by sigmoid(u) / floor.

    A linear head on the features and inner layers learns a degradation score: how badly a view
    matches the other views of its image. Then u = -sum w_i s_i, over that score and the component
    scores of `auto`, is learned on held-out images with w >= 0: once with views of one image as
    positives and, given labels, once more with images of one class. The two sets of weights are
    added. Every weight starts at zero. See
    ["Temperature as Uncertainty in Contrastive Learning"](https://arxiv.org/abs/2110.04403).

    Args:
        steps: Training steps for each of these.
        signs: The names of the components. Fitting sets it, and `inner` and `clusters` too.

    Examples:
        >>> detector = Detector(scorers.Tau()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    wants = ("layers", CERTAINTY)
    wants_views = True
    tunes = True
    floor: float = FLOOR

    damage: Tensor  # the degradation head's weights
    weights: Tensor

    def __init__(
        self,
        steps: int = 40,
        signs: Iterable[str] = (),
        inner: str | None = None,
        clusters: int = 0,
    ) -> None:
        super().__init__(signs, inner, clusters)
        require(steps >= 0, "tau's steps cannot be negative.")
        self.steps = steps
        for name in ("damage", "weights"):
            self.register_buffer(name, torch.empty(0))

    def prepared(self, known: FittingSet) -> Scorer:
        if CERTAINTY in known:
            return EncoderTau(float(known[CERTAINTY][0, 1]))
        has_views = VIEWS + "features" in known
        inner = inner_output(known)
        require(
            known.classes > 1 or has_views,
            "tau needs two or more labelled classes, or augmented views. Fit it on images, or on "
            "the output of `tau-probe embed --scorer tau`.",
        )
        if has_views and f"{VIEWS}{inner}" not in known:
            inner = None
        weights, clusters = default_components(known)
        names = list(weights)
        if has_views:
            names.append("damage")
        return Tau(self.steps, names, inner, clusters)

    def fit(self, known: FittingSet) -> None:
        super().fit(known)
        if "damage" in self.signs:
            rows = known.sample(_MAX_IMAGES)
            views = {name: _with_views(known, name, rows) for name in self.inputs}
            x = self.ridge.joined(Batch({name: v.flatten(0, 1) for name, v in views.items()}))
            self.damage = learn_weights(
                x.unflatten(0, (len(rows), -1)),
                views["features"],
                None,
                known.generator(),
                steps=self.steps,
                decay=_HEAD_DECAY,
            )

    def components(self, batch: Batch) -> dict[str, Tensor]:
        found = super().components(batch)
        if "damage" in self.signs:
            found["damage"] = self.ridge.joined(batch) @ self.damage
        return found

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        require(
            len(held_out) >= MIN_HELD_OUT,
            f"tau needs at least {MIN_HELD_OUT} distinct images in classes of two or more, as it "
            "learns from held-out images. Add images, or use `auto`.",
        )
        super().tune(held_out, measures, view_measures)
        rows = held_out.sample(_MAX_IMAGES)
        learn = partial(
            learn_weights,
            generator=held_out.generator(),
            steps=self.steps,
            decay=_COMPONENT_DECAY,
            lowest=0,
        )
        scores = self.standardised(measures[rows, None])
        self.weights = scores.new_zeros(len(self.signs))
        if held_out.classes > 1:
            self.weights += learn(scores, held_out.features[rows, None], held_out.targets[rows])
        if view_measures is not None:
            scores = torch.cat([scores, self.standardised(view_measures[rows])], dim=1)
            self.weights += learn(scores, _with_views(held_out, "features", rows), None)

    def combine(self, measures: Tensor) -> Tensor:
        return (self.standardised(measures) * self.weights).sum(-1)

    def summary(self) -> str:
        return self.described(self.weights, "weights from the contrastive loss")


def _with_views(known: FittingSet, name: str, rows: Tensor) -> Tensor:
    """[rows, 1 + views, width], the image itself first."""
    return torch.cat([known[name][rows, None], known[VIEWS + name][rows]], dim=1)
