"""`auto` as version 1 probes store it: a weighted sum of standardised scores."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.scorers.base import Scorer
from tau_probe.detect.scorers.from_logits import Energy
from tau_probe.detect.scorers.knn import KNN
from tau_probe.detect.scorers.mahalanobis import StageDistance
from tau_probe.detect.scorers.residual import Residual
from tau_probe.detect.scorers.whitened_cosine import WhitenedCosine

# Saved probes name these parts, so a part's meaning never changes: add a new one instead.
_PARTS: dict[str, Callable[[], Scorer]] = {
    "cosine": partial(WhitenedCosine, shrinkage=None),
    "energy": Energy,
    "residual": Residual,
    "neighbours": partial(KNN, k=5),
    "centred_neighbours": partial(KNN, k=5, centred=True),
    "stage": StageDistance,
}
_MIN_HELD_OUT = 4
# Huge activations have a very low energy, which must not outvote the other parts' alarm.
_MOST_FAMILIAR = -2.0


class Blend(Scorer):
    wants: ClassVar[tuple[str, ...]] = ("stages",)
    tunes = True

    offsets: Tensor
    spreads: Tensor
    weights: Tensor

    def __init__(self, parts: Iterable[str] = ()) -> None:
        super().__init__("offsets", "spreads", "weights")
        self.parts = nn.ModuleDict({name: _PARTS[name]() for name in parts})

    def prepared(self, known: FittingSet) -> Scorer:
        if known.classes > 1:
            weights = {"cosine": 1.0, "energy": 1.0, "residual": 0.3}
        else:
            weights = {"neighbours": 1.0, "centred_neighbours": 0.5}
        if "stages" in known:
            weights["stage"] = 0.5
        if len(known) - known.classes < _MIN_HELD_OUT:
            # Too few images can be held out to put the parts on one scale.
            weights = dict([next(iter(weights.items()))])
        blend = type(self)(weights)
        blend.weights = torch.tensor(list(weights.values()))
        blend.offsets, blend.spreads = torch.zeros(len(weights)), torch.ones(len(weights))
        return blend

    def _scorers(self) -> list[Scorer]:
        return [part for part in self.parts.values() if isinstance(part, Scorer)]

    @property
    def inputs(self) -> set[str]:
        return {name for part in self._scorers() for name in part.inputs}

    def fit(self, known: FittingSet) -> None:
        for part in self._scorers():
            part.fit(known)

    def measure(self, batch: Batch) -> Tensor:
        return torch.stack([part(batch) for part in self._scorers()], dim=1)

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        if len(measures) >= _MIN_HELD_OUT:
            self.offsets, self.spreads = measures.mean(0), measures.std(0).clamp(min=1e-4)

    def standardised(self, measures: Tensor) -> Tensor:
        return ((measures - self.offsets) / self.spreads).clamp(min=_MOST_FAMILIAR)

    def combine(self, measures: Tensor) -> Tensor:
        return (self.standardised(measures) * self.weights).sum(-1)
