"""The pooled features and the inner layers as one vector, scaled so that no layer dominates."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.fitted_module import FittedModule
from tau_probe.detect.batches import Batch

_INNER_SHARE = 0.6  # the share of the total variance that the inner layers get
# Inner columns are scaled in blocks. Layers are usually multiples of this wide, so a block seldom
# spans two of them.
_BLOCK_WIDTH = 64
_EQUALISING_POWER = 0.75  # 0 would leave the blocks' variances as they are, and 1 make them equal.


def inner_output(batch: Batch) -> str | None:
    """The name of the richest output that there is beside `features`."""
    return next((name for name in ("layers", "stages") if name in batch), None)


class JoinedFeatures(FittedModule):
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
        pooled, inner = variances.tensor_split([known.features.shape[1]])
        pooled_share = 1 - _INNER_SHARE if self.inner else 1
        self.scale = _with_variance(torch.ones_like(pooled), pooled, pooled_share)
        if self.inner:
            blocks = inner.split(_BLOCK_WIDTH)
            block_variances = torch.cat([block.mean().expand(len(block)) for block in blocks])
            floored = block_variances + 1e-3 * inner.mean() + 1e-20
            equalising = floored ** (-_EQUALISING_POWER / 2)
            self.scale = torch.cat([self.scale, _with_variance(equalising, inner, _INNER_SHARE)])

    def forward(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        return (self._unscaled(batch, rows) - self.centre) * self.scale

    def _unscaled(self, batch: Batch, rows: Tensor | None) -> Tensor:
        if rows is not None:
            batch = Batch({name: batch[name][rows] for name in self.inputs})
        if not self.inner:
            return batch.unit
        return torch.cat([batch.unit, F.normalize(batch[self.inner])], dim=1)


def _with_variance(scale: Tensor, variances: Tensor, total: float) -> Tensor:
    """A multiple of `scale` under which the columns' variances add up to `total`."""
    scale = scale / scale.mean()
    return scale * (total / (scale.square() * variances).sum().clamp(min=1e-8)).sqrt()
