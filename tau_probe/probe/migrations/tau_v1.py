"""`tau` as version 1 probes store it. It is loaded and scored; fitting gives today's `tau`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tau_probe.detect.batches import FittingSet
from tau_probe.detect.scorers.base import Scorer
from tau_probe.detect.scorers.tau import Tau
from .auto_v1 import Blend


class TauBlend(Blend):
    floor: float = 0.03

    bias: Tensor

    def __init__(self, parts: Iterable[str] = ()) -> None:
        super().__init__(parts)
        self.register_buffer("bias", torch.zeros(()))

    def prepared(self, known: FittingSet) -> Scorer:
        return Tau().prepared(known)

    def combine(self, measures: Tensor) -> Tensor:
        return super().combine(measures) - self.bias
