"""Models of what is normal. Each gives a distance for every patch, cell or image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.fitted_module import FittedModule
from tau_probe.core.linear_algebra import principal_axes
from tau_probe.core.neighbours import least_squared_distance, top_products
from tau_probe.detect.batches import FittingSet
from .samples import farthest_first, patches_in, sample_patches

# How many patches or cells each fit samples: bounds on memory and time.
_BANK_CANDIDATES = 64_000
_PATCHES_FOR_COVARIANCE = 16_000
_PATCHES_FOR_PCA = 32_000
_CELLS_FOR_COVARIANCE = 8_000
_IMAGES_FOR_PLACES = 100
_ROWS_AT_ONCE = 4096
_SKETCH_WIDTH = 64  # The bank is chosen in a random projection of this width, which is quicker.
_CELLS_PER_SIDE = 16  # Stored probes depend on it.
# The share of the mean variance that is added in every direction before whitening. Cells and whole
# images are fewer than patches, so their covariances need more.
_PATCH_SHRINKAGE = 0.01
_COARSE_SHRINKAGE = 0.1
# A place's scale is shrunk towards 1, as if this many more images had shown no difference.
_PLACE_PRIOR_IMAGES = 4
_LEAST_PLACE_SCALE = 0.75  # A blank background has almost no residual, which would magnify a speck.
_TINY = 1e-8  # keeps distances positive, as their logarithms are taken


def whitener(rows: Tensor, floor: float) -> Tensor:
    """W with W W' = (S + floor * mean variance * I)^-1, S being the second moment of `rows`."""
    moment = (rows.T @ rows).double() / len(rows)
    identity = torch.eye(len(moment), dtype=moment.dtype, device=moment.device)
    root = torch.linalg.cholesky(moment + (floor * moment.diagonal().mean() + _TINY) * identity)
    return torch.linalg.solve_triangular(root, identity, upper=False).T.float().contiguous()


class PatchBank(FittedModule):
    """The distance from a whitened patch to the nearest ray through a known one."""

    centre: Tensor
    whitening: Tensor
    rays: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "whitening", "rays")

    def fit(self, known: FittingSet, size: int) -> None:
        sample, generator = sample_patches(known, _BANK_CANDIDATES), known.generator()
        subset = torch.randperm(len(sample), generator=generator)[:_PATCHES_FOR_COVARIANCE]
        for_covariance = sample[subset].float()
        self.centre = for_covariance.mean(0)
        self.whitening = whitener(self.unit(for_covariance), _PATCH_SHRINKAGE)
        projection = torch.randn(sample.shape[1], _SKETCH_WIDTH, generator=generator)
        sketch = self.whitening @ projection.to(known.device)
        points = torch.cat([self.unit(part) @ sketch for part in sample.split(_ROWS_AT_ONCE)])
        self.rays = F.normalize(self.unit(sample[farthest_first(points, size)]) @ self.whitening)

    def forward(self, grids: Tensor) -> Tensor:
        white = self.unit(grids) @ self.whitening
        along = top_products(white, self.rays)[..., 0].clamp(min=0)
        return (white.square().sum(-1) - along.square()).clamp(min=_TINY).sqrt()

    def unit(self, patches: Tensor) -> Tensor:
        return F.normalize(patches.float() - self.centre, dim=-1)


class PatchSubspace(FittedModule):
    """What is left of a unit-length patch outside the known patches' principal axes."""

    centre: Tensor
    mean: Tensor
    axes: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "mean", "axes")

    def fit(self, known: FittingSet, variance: float) -> None:
        sample = sample_patches(known, _PATCHES_FOR_PCA).float()
        self.centre = sample.mean(0)
        sample = F.normalize(sample.sub_(self.centre), out=sample)
        self.mean = sample.mean(0)
        sample -= self.mean
        pca = principal_axes(sample)
        # At least one axis is left out, or every residual would be zero.
        self.axes = pca.leading(min(max(pca.rank_for(variance), 1), sample.shape[1] - 1))

    def forward(self, grids: Tensor) -> Tensor:
        centred = F.normalize(grids - self.centre, dim=-1) - self.mean
        kept = (centred @ self.axes).square().sum(-1)
        return (centred.square().sum(-1) - kept).clamp(min=_TINY).sqrt()


class PlaceScale(FittedModule):
    """The known patches' mean residual in each of 16 x 16 cells, over that in all of them.

    Edges and print leave large distances in good images too, and would hide a faint defect
    elsewhere. Where images are not aligned, it is near 1 everywhere.
    """

    scale: Tensor

    def __init__(self) -> None:
        super().__init__("scale")

    def fit(self, known: FittingSet, subspace: PatchSubspace) -> None:
        patches = patches_in(known)
        rows = known.sample(_IMAGES_FOR_PLACES, among=patches.present.nonzero()[:, 0]).tolist()
        residuals = [cells(subspace(patches.grid(row))[..., None])[..., 0] for row in rows]
        usual, trust = torch.stack(residuals).mean(0), len(rows) / (len(rows) + _PLACE_PRIOR_IMAGES)
        self.scale = (1 + trust * (usual / usual.mean() - 1)).clamp(min=_LEAST_PLACE_SCALE)

    def forward(self, distances: Tensor) -> Tensor:
        """Distances [N, h, w], each divided by its place's scale."""
        scale = F.interpolate(self.scale[None, None], distances.shape[1:], mode="bilinear")
        return distances / scale[0]


class CellGaussian(FittedModule):
    """The Mahalanobis distance of each of 16 x 16 cells from what is usually in that place."""

    usual: Tensor  # each cell's mean. All the cells share one covariance.
    whitening: Tensor

    def __init__(self) -> None:
        super().__init__("usual", "whitening")

    def fit(self, known: FittingSet) -> None:
        patches = patches_in(known)
        rows = patches.present.nonzero()[:, 0].tolist()
        self.usual = sum((cells(patches.grid(row)) for row in rows), torch.zeros(())) / len(rows)
        deviations = sample_patches(
            known, _CELLS_FOR_COVARIANCE, lambda grid: cells(grid) - self.usual
        )
        self.whitening = whitener(deviations.float(), _COARSE_SHRINKAGE)

    def forward(self, grids: Tensor) -> Tensor:
        white = (cells(grids) - self.usual) @ self.whitening
        return white.square().sum(-1).clamp(min=_TINY).sqrt()

    def alignment(self) -> float:
        """The share of the cells' variance that their places explain."""
        between = self.usual.flatten(0, 1).var(0, correction=0).sum()
        # The inverse of the whitening is a square root of the shrunk covariance.
        within = torch.linalg.inv(self.whitening).square().sum() / (1 + _COARSE_SHRINKAGE)
        return float(between / (between + within))


def cells(grids: Tensor) -> Tensor:
    """[..., h, w, C] averaged to [..., 16, 16, C]. Adaptive pooling would not export."""
    rows, columns = (_shares(length, grids.device) for length in grids.shape[-3:-1])
    return columns @ (rows @ grids.flatten(-2)).unflatten(-1, grids.shape[-2:])


def _shares(length: int, device: torch.device) -> Tensor:
    """[16, length]: how much of each cell each patch covers."""
    edges = torch.arange(length + 1, device=device) * _CELLS_PER_SIDE / length
    covered = (edges - torch.arange(_CELLS_PER_SIDE, device=device)[:, None]).clamp(0, 1)
    return covered[:, 1:] - covered[:, :-1]


class WholeImages(FittedModule):
    """The distance to the nearest known image, whitened along the axes that they span."""

    centre: Tensor
    axes: Tensor
    gains: Tensor
    bank: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "axes", "gains", "bank")

    def fit(self, features: Tensor) -> None:
        self.centre = features.mean(0)
        axes, scatter = principal_axes(features - self.centre)
        variances = scatter.to(features.dtype) / len(features)
        floor = _COARSE_SHRINKAGE * variances.mean() + _TINY
        self.axes = axes.to(features.dtype).contiguous()
        # In units of the floor, so that what lies outside the axes needs no gain.
        self.gains = (floor / (variances + floor)).sqrt()
        self.bank = (features - self.centre) @ self.axes * self.gains

    def forward(self, features: Tensor) -> Tensor:
        centred = features - self.centre
        inside = centred @ self.axes
        outside = (centred - inside @ self.axes.T).square().sum(1)
        to_nearest = least_squared_distance(inside * self.gains, self.bank)
        return (outside + to_nearest).clamp(min=_TINY).sqrt()
