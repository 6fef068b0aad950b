"""Models of what is normal. Each gives a distance for every patch, cell or image."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tau_probe.detect.batches import FittingSet
from .samples import farthest_first, patches_in, sample_patches, thinned

_CANDIDATES, _FOR_COVARIANCE, _CELLS_FOR_COVARIANCE = 64_000, 16_000, 8_000
_SKETCH_WIDTH, _ROWS_AT_ONCE = 64, 4096
_CELLS_A_SIDE = 16
_TINY = 1e-8


class _Model(nn.Module):
    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.empty(0))


def whitener(rows: Tensor, floor: float) -> Tensor:
    """W with W W' = (S + floor * mean variance * I)^-1, S being the second moment of `rows`."""
    moment = (rows.T @ rows).double() / len(rows)
    identity = torch.eye(len(moment), dtype=moment.dtype, device=moment.device)
    root = torch.linalg.cholesky(moment + (floor * moment.diagonal().mean() + _TINY) * identity)
    return torch.linalg.solve_triangular(root, identity, upper=False).T.float().contiguous()


class PatchBank(_Model):
    """The distance from a whitened patch to the nearest ray through a known one."""

    centre: Tensor
    whitening: Tensor
    rays: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "whitening", "rays")

    def fit(self, known: FittingSet, size: int) -> None:
        sample, generator = sample_patches(known, _CANDIDATES), known.generator()
        some = thinned(sample, _FOR_COVARIANCE, generator)
        self.centre = some.mean(0)
        self.whitening = whitener(self._unit(some), floor=0.01)
        # A random projection keeps distances well enough to choose by, and is far narrower.
        projection = torch.randn(sample.shape[1], _SKETCH_WIDTH, generator=generator)
        sketch = self.whitening @ projection.to(known.device)
        points = torch.cat([self._unit(part) @ sketch for part in sample.split(_ROWS_AT_ONCE)])
        self.rays = F.normalize(self._unit(sample[farthest_first(points, size)]) @ self.whitening)

    def forward(self, grids: Tensor) -> Tensor:
        white = self._unit(grids) @ self.whitening
        along = (white @ self.rays.T).amax(-1).clamp(min=0)
        return (white.square().sum(-1) - along.square()).clamp(min=_TINY).sqrt()

    def _unit(self, patches: Tensor) -> Tensor:
        return F.normalize(patches.float() - self.centre, dim=-1)


class PatchSubspace(_Model):
    """What is left of a unit-length patch outside the known patches' main axes."""

    centre: Tensor
    mean: Tensor
    axes: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "mean", "axes")

    def fit(self, known: FittingSet, variance: float) -> None:
        sample = sample_patches(known, 2 * _FOR_COVARIANCE).float()
        self.centre = sample.mean(0)
        sample = F.normalize(sample.sub_(self.centre), out=sample)
        self.mean = sample.mean(0)
        sample -= self.mean
        spreads, axes = torch.linalg.eigh((sample.T @ sample).double())
        rank = int((spreads.flip(0).cumsum(0) < variance * spreads.sum()).sum()) + 1
        self.axes = axes.flip(1)[:, : min(rank, len(axes) - 1)].float().contiguous()

    def forward(self, grids: Tensor) -> Tensor:
        centred = F.normalize(grids - self.centre, dim=-1) - self.mean
        kept = (centred @ self.axes).square().sum(-1)
        return (centred.square().sum(-1) - kept).clamp(min=_TINY).sqrt()


class Layout(_Model):
    """The Mahalanobis distance of each of 16 x 16 cells from what is usually in that place."""

    usual: Tensor
    whitening: Tensor

    def __init__(self) -> None:
        super().__init__("usual", "whitening")

    def fit(self, known: FittingSet) -> None:
        patches = patches_in(known)
        rows = patches.present.nonzero()[:, 0].tolist()
        self.usual = sum((cells(patches.grid(row)) for row in rows), torch.zeros(())) / len(rows)
        apart = sample_patches(known, _CELLS_FOR_COVARIANCE, lambda grid: cells(grid) - self.usual)
        self.whitening = whitener(apart.float(), floor=0.1)

    def forward(self, grids: Tensor) -> Tensor:
        white = (cells(grids) - self.usual) @ self.whitening
        return white.square().sum(-1).clamp(min=_TINY).sqrt()


def cells(grids: Tensor) -> Tensor:
    """[..., h, w, C] averaged to [..., 16, 16, C]. Adaptive pooling would not export."""
    rows, columns = (_shares(length, grids.device) for length in grids.shape[-3:-1])
    return columns @ (rows @ grids.flatten(-2)).unflatten(-1, grids.shape[-2:])


def _shares(length: int, device: torch.device) -> Tensor:
    """[16, length]: how much of each cell each patch covers."""
    edges = torch.arange(length + 1, device=device) * _CELLS_A_SIDE / length
    covered = (edges - torch.arange(_CELLS_A_SIDE, device=device)[:, None]).clamp(0, 1)
    return covered[:, 1:] - covered[:, :-1]


class WholeImages(_Model):
    """The distance to the nearest known image, whitened along the axes that they span."""

    centre: Tensor
    axes: Tensor
    gains: Tensor
    bank: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "axes", "gains", "bank")

    def fit(self, features: Tensor) -> None:
        self.centre = features.mean(0)
        _, lengths, axes = torch.linalg.svd(features - self.centre, full_matrices=False)
        variances = lengths.square() / len(features)
        floor = 0.1 * variances.mean() + _TINY
        # In units of the floor, so that what lies outside the axes needs no gain.
        self.axes, self.gains = axes.T.contiguous(), (floor / (variances + floor)).sqrt()
        self.bank = (features - self.centre) @ self.axes * self.gains

    def forward(self, features: Tensor) -> Tensor:
        centred = features - self.centre
        inside = centred @ self.axes
        outside = (centred - inside @ self.axes.T).square().sum(1)
        white = inside * self.gains
        nearest = (self.bank.square().sum(1) - 2 * white @ self.bank.T).amin(1)
        return (outside + nearest + white.square().sum(1)).clamp(min=_TINY).sqrt()
