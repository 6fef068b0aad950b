"""Smoothing values over the nearest neighbours among a pool's images."""

import torch
from torch import Tensor

_NEIGHBOURS = 10
_SHARPNESS = 3  # A link's weight is its cosine to this power.
_LEAST_COSINE = 1e-3
_ROUNDS = 25  # after which under 1% of the change is left


class Links:
    """From each query to its nearest members, by `cosines` [queries, members].

    A pair at minus infinity is never linked. A query with no link keeps its own value. `share`
    is the neighbours' part of a smoothed value.
    """

    def __init__(self, cosines: Tensor, share: float = 0.6) -> None:
        best, self._rows = cosines.topk(min(_NEIGHBOURS, cosines.shape[1]))
        weights = best.clamp(min=_LEAST_COSINE) ** _SHARPNESS * best.isfinite()
        self._weights = share * weights / weights.sum(1, keepdim=True).clamp(min=1e-20)

    def blend(self, own: Tensor, of_members: Tensor) -> Tensor:
        """The queries' `own` values [queries, ...], mixed with their neighbours' smoothed ones."""
        change = of_members[self._rows] - own[:, None]
        return own + torch.einsum("qn,qn...->q...", self._weights, change)

    def smooth(self, own: Tensor) -> Tensor:
        """Where the queries are the members: the fixed point of `blend`."""
        smoothed = own
        for _ in range(_ROUNDS):
            smoothed = self.blend(own, smoothed)
        return smoothed
