"""Centring features, and principal component analysis."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# An eigenvalue below this share of the largest is rounding error, and so is its axis.
_NEGLIGIBLE = 1e-12
_POWER_ITERATIONS = 3  # a round number; each one costs two passes over the rows


def centred_on(features: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that normalises rows, subtracts the mean of these unit features, and normalises
    again. Cosines are then measured around the data, not around the origin.
    """
    centre = F.normalize(features).mean(0)
    return lambda rows: F.normalize(F.normalize(rows) - centre)


class PrincipalAxes(NamedTuple):
    """The min(N, D) principal axes of N rows, the strongest first, in float64."""

    axes: Tensor  # [D, min(N, D)]: unit columns. One that the rows do not span may be zero.
    scatter: Tensor  # the rows' sum of squares along each axis

    def leading(self, count: int) -> Tensor:
        """The first `count` axes, float32 [D, count]."""
        return self.axes[:, :count].float().contiguous()

    def rank_for(self, share: float) -> int:
        """The fewest axes that hold this share of the variance; 0 if there is no variance."""
        before_each = self.scatter.cumsum(0) - self.scatter
        return int((before_each < share * self.scatter.sum()).sum())


def principal_axes(rows: Tensor) -> PrincipalAxes:
    """The axes about the origin: for PCA, subtract the mean first."""
    return principal_axes_of_blocks([rows], *rows.shape)


def principal_axes_of_blocks(blocks: Iterable[Tensor], count: int, width: int) -> PrincipalAxes:
    """`principal_axes` of `count` rows that come in blocks, so that many need not be held at once.

    It decomposes the smaller of X X' and X' X. The second is multiplied in the blocks' own
    precision, and everything else is done in float64.
    """
    if count < width:
        rows = torch.cat(list(blocks)).double()
        scatter, combinations = torch.linalg.eigh(rows @ rows.T)
        spanned = scatter > _NEGLIGIBLE * scatter[-1]
        axes = F.normalize(rows.T @ combinations, dim=0) * spanned
    else:
        scatter, axes = torch.linalg.eigh(sum((block.T @ block).double() for block in blocks))
    return PrincipalAxes(axes.flip(1), scatter.flip(0).clamp(min=0))


def approximate_principal_axes(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """An orthonormal basis [D, count] near the span of the first axes, by subspace iteration.

    It needs no D x D matrix. `torch.svd_lowrank` does the same, but draws from the global
    generator.
    """
    width = rows.shape[1]
    axes = torch.randn(width, min(count, width), generator=generator).to(rows)
    for _ in range(_POWER_ITERATIONS):
        axes = torch.linalg.qr(rows.T @ (rows @ axes)).Q
    return axes
