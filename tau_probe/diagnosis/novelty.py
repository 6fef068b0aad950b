"""A novelty score that learns from the pool, and its p-value.

A new class is a dense part of the pool with no known image near it, which no single image can show.
Held-out known images are mixed into the pool and treated as it is, so their scores say what a known
image would get. That follows "Adaptive novelty detection with false discovery rate guarantee".
"""

import torch
from torch import Tensor

from tau_probe.core.ranks import rows_by_group
from tau_probe.detect.batches import Batch
from .folds import Fold
from .graph import Links
from .known_images import KnownImages

# The kernel is exp(_SHARPNESS * (cosine - 1)). Halving or doubling either changes little.
_SHARPNESS = 2.0
_PENALTY = 1.0
_MAX_JUNK = 200  # a bound on time


class Mixture:
    """One fold's held-out images and a sample of the pool, which together are its members.

    An image's novelty is the sum of two standardised scores, smoothed over its neighbours among the
    members: `auto`, and a kernel ridge regression of the fitted images (0) against the members (1).
    Both the regression and the smoothing leave out the unit of the nearest member. For a member
    that is its own clip or group, so no image is made novel by its own copies.

    Attributes:
        held: The novelty of each held-out image.
    """

    def __init__(self, fold: Fold, known: KnownImages, sample: Batch, units: Tensor) -> None:
        self._fold = fold
        own = known.units[fold.held_rows]
        self._units = torch.cat([own, units + own.max() + 1]).unique(return_inverse=True)[1]
        parts = [fold.held, sample]
        if len(known.junk):  # It counts as novel, but is no neighbour.
            parts.append(Batch(known.junk[-_MAX_JUNK:].outputs))
        self._bank = torch.cat([*map(fold.embed, parts), fold.references])
        cosines = self._bank @ self._bank.T
        is_novel = (torch.arange(len(cosines)) < sum(map(len, parts))).float()
        self._coefficients, alone = _left_out(_kernel(cosines), is_novel, self._units)
        # A known class that is commoner in the pool rises as a whole, its fitted images too.
        sums = torch.zeros(len(fold.directions)).index_add_(0, fold.kinds, alone[is_novel == 0])
        self._levels = sums / fold.kinds.bincount(minlength=len(sums)).clamp(min=1)

        regression, links = self._compared(self._bank[: len(self._units)])
        auto = torch.cat([fold.score(fold.held), fold.score(sample)])
        scores = torch.stack([auto, regression], 1)
        self._means, self._spreads = scores.mean(0), scores.std(0).clamp(min=1e-4)
        self._smoothed = links.smooth(self._summed(scores))
        self.held = self(fold.held)

    def __call__(self, batch: Batch) -> Tensor:
        regression, links = self._compared(self._fold.embed(batch))
        scores = torch.stack([self._fold.score(batch), regression], 1)
        return links.blend(self._summed(scores), self._smoothed)

    def _compared(self, unit: Tensor) -> tuple[Tensor, Links]:
        cosines = unit @ self._bank.T
        to_members = cosines[:, : len(self._units)]
        units = self._units[to_members.argmax(1)]
        regression = (_kernel(cosines) * self._coefficients[units]).sum(1)
        regression -= self._levels[(unit @ self._fold.directions.T).argmax(1)]
        return regression, Links(to_members.masked_fill(units[:, None] == self._units, -torch.inf))

    def _summed(self, scores: Tensor) -> Tensor:
        return ((scores - self._means) / self._spreads).sum(1)


def _kernel(cosines: Tensor) -> Tensor:
    return (_SHARPNESS * (cosines - 1)).exp()


def _left_out(kernel: Tensor, targets: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """The regression's coefficients [units, rows] without each unit of the first rows, and each
    row's leave-one-out prediction. The targets are centred.

    With H the inverse of the penalised kernel, the first is a - H[:, g] H[g, g]^-1 a[g] for unit g.
    """
    kernel.diagonal().add_(_PENALTY)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    whole = inverse @ (targets - targets.mean())
    changes = [
        torch.linalg.solve(inverse[rows][:, rows], whole[rows]) @ inverse[rows]
        for rows in rows_by_group(units)
    ]
    return whole - torch.stack(changes), targets - targets.mean() - whole / inverse.diagonal()


class PoolNovelty:
    """Each image's novelty, averaged over the folds, and its cross-conformal p-value.

    In each fold an image is ranked against that fold's held-out images, and the counts are added.
    Each of `subsets` is a mask of the held-out images, such as one camera's. The p-value is the
    largest of those among all the images and among each subset.
    """

    def __init__(self, mixtures: list[Mixture], subsets: list[Tensor]) -> None:
        self._mixtures = mixtures
        self._held = held = torch.cat([mixture.held for mixture in self._mixtures])
        self._subsets = torch.stack([torch.ones_like(held, dtype=torch.bool), *subsets], 1).float()
        self._mean, self._spread = held.mean(), held.std().clamp(min=1e-4)

    def held_p_values(self) -> Tensor:
        """Each held-out image's rank among them all, as a share."""
        return (self._held >= self._held[:, None]).double().mean(1)

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The novelty is in standard deviations of the held-out images'."""
        found = [mixture(batch) for mixture in self._mixtures]
        # The margin keeps rounding from breaking a tie against the image.
        as_high = [m.held + 1e-4 >= x[:, None] for m, x in zip(self._mixtures, found, strict=True)]
        counts = (torch.cat(as_high, 1).float() @ self._subsets).double()
        p_value = ((1 + counts) / (1 + self._subsets.sum(0).double())).amax(1)
        return (torch.stack(found).mean(0) - self._mean) / self._spread, p_value
