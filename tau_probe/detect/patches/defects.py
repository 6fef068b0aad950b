"""What images labelled `_junk` show of a defect, and how much each patch is like that."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.fitted_module import FittedModule
from tau_probe.core.patches import Patches
from .maps import TOP_PATCHES
from .models import PatchBank

MAX_DEFECTS = 500  # the latest images that are learned from: a bound on time and the probe's size
_PENALTY = 1.0  # the ridge penalty, against examples of unit length


class Defects(FittedModule):
    """A linear discriminant between the junk images' most unusual patches and the known ones.

    An image's example is the mean direction of its five most unusual patches, whitened by the
    known patches' covariance. Ridge regression finds one direction along which every example
    scores near 1, so that many images of one defect do not drown a few of another.

    Attributes:
        examples: Those patches as the backbone gave them, float16 [images, 5, C]. A later fit
            takes them in place of the images.
    """

    examples: Tensor
    direction: Tensor

    def __init__(self) -> None:
        super().__init__("examples", "direction")

    def fit(self, junk: Patches, bank: PatchBank, distances: Callable[[Tensor], Tensor]) -> None:
        """`distances` says how unusual each patch of grids [N, h, w, C] is."""
        rows = junk.present.nonzero()[-MAX_DEFECTS:, 0].tolist()
        self.examples = torch.stack([_most_unusual(junk.grid(row), distances) for row in rows])
        white = F.normalize(bank.unit(self.examples) @ bank.whitening, dim=-1)
        means = F.normalize(white.mean(1))
        kernel = means @ means.T
        kernel.diagonal().add_(_PENALTY)
        weights = torch.linalg.solve(kernel, torch.ones_like(kernel[0]))
        self.direction = bank.whitening @ F.normalize(weights @ means, dim=0)

    def forward(self, unit_patches: Tensor) -> Tensor:
        return unit_patches @ self.direction


def _most_unusual(grid: Tensor, distances: Callable[[Tensor], Tensor]) -> Tensor:
    order = distances(grid[None]).flatten().argsort(descending=True)
    # A grid with fewer patches than that repeats them.
    return grid.flatten(0, 1)[order[:TOP_PATCHES].repeat(TOP_PATCHES)[:TOP_PATCHES]].half()
