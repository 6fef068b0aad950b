"""The pooled features and the inner layers as one vector, in which no layer drowns the others."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.detect.batches import Batch
from .base import FittedModule

_INNER_SHARE = 0.6  # of the variance
_RUN = 64  # columns that share a scale: layers are multiples of it wide, as a rule
_EVENNESS = 0.75  # 1 would give every run the same variance


def inner_output(batch: Batch) -> str | None:
    """The name of the richest output that there is beside `features`."""
    return next((name for name in ("layers", "stages") if name in batch), None)


class Joined(FittedModule):
    """Unit features, then the output `inner`; centred, and of mean square length 1 when fitted."""

    centre: Tensor
    scale: Tensor

    def __init__(self, inner: str | None) -> None:
        super().__init__("centre", "scale")
        self.inner = inner

    @property
    def inputs(self) -> list[str]:
        return ["features", self.inner] if self.inner else ["features"]

    def fit(self, known: Batch, rows: Tensor) -> None:
        variances, self.centre = torch.var_mean(self._unscaled(known, rows), 0, correction=0)
        own, inner = variances.tensor_split([known.features.shape[1]])
        self.scale = _with_variance(torch.ones_like(own), own, 1 - _INNER_SHARE * bool(self.inner))
        if self.inner:
            runs = torch.cat([run.mean().expand(len(run)) for run in inner.split(_RUN)])
            even = (runs + 1e-3 * inner.mean() + 1e-20) ** (-_EVENNESS / 2)
            self.scale = torch.cat([self.scale, _with_variance(even, inner, _INNER_SHARE)])

    def forward(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        return (self._unscaled(batch, rows) - self.centre) * self.scale

    def _unscaled(self, batch: Batch, rows: Tensor | None) -> Tensor:
        if rows is not None:
            batch = Batch({name: batch[name][rows] for name in self.inputs})
        if not self.inner:
            return batch.unit
        return torch.cat([batch.unit, F.normalize(batch[self.inner])], dim=1)


def _with_variance(scale: Tensor, variances: Tensor, total: float) -> Tensor:
    scale = scale / scale.mean()
    return scale * (total / (scale.square() * variances).sum().clamp(min=1e-8)).sqrt()
