"""`auto` and `tau` as version 1 probes store them. They only score: `update` fits today's."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.scorers import KNN, Auto, Energy, Scorer, Tau, WhitenedCosine
from tau_probe.detect.scorers.residual import Residual
from tau_probe.detect.scorers.whitening import Whitening

_LOWEST_STANDARD_SCORE = -2.0


class _StageDistance(Scorer):
    """The log of the whitened distance from all known images, in an earlier stage."""

    wants = ("stages",)

    def __init__(self) -> None:
        super().__init__()
        self.whitening = Whitening()

    def forward(self, batch: Batch) -> Tensor:
        squared_lengths, _ = self.whitening(batch["stages"])
        return squared_lengths[:, 0].clamp(min=1e-6).log() / 2


_PARTS: dict[str, Callable[[], Scorer]] = {
    "cosine": partial(WhitenedCosine, shrinkage=None),
    "energy": Energy,
    "residual": Residual,
    "neighbours": partial(KNN, k=5),
    "centred_neighbours": partial(KNN, k=5, centred=True),
    "stage": _StageDistance,
}


class AutoV1(Scorer):
    """A weighted sum of standardised scores."""

    wants: ClassVar[tuple[str, ...]] = ("stages",)

    offsets: Tensor
    spreads: Tensor
    weights: Tensor

    def __init__(self, parts: Iterable[str] = ()) -> None:
        super().__init__("offsets", "spreads", "weights")
        self.parts: Any = nn.ModuleDict({name: _PARTS[name]() for name in parts})

    @property
    def inputs(self) -> set[str]:
        return {name for part in self.parts.values() for name in part.inputs}

    def prepared(self, known: FittingSet) -> Scorer:
        return Auto().prepared(known)

    def forward(self, batch: Batch) -> Tensor:
        scores = torch.stack([part(batch) for part in self.parts.values()], dim=1)
        standardised = ((scores - self.offsets) / self.spreads).clamp(min=_LOWEST_STANDARD_SCORE)
        return (standardised * self.weights).sum(-1)


class TauV1(AutoV1):
    floor: float = 0.03

    bias: Tensor

    def __init__(self, parts: Iterable[str] = ()) -> None:
        super().__init__(parts)
        self.register_buffer("bias", torch.zeros(()))

    def prepared(self, known: FittingSet) -> Scorer:
        return Tau().prepared(known)

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(batch) - self.bias
