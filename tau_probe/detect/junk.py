"""A score for how much an image is like those labelled `_junk`, rather than the known ones."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Embeddings
from .batches import Batch, FittingSet
from .patches.samples import patches_in
from .scorers.base import MIN_HELD_OUT, Scorer
from .scorers.inspection import Inspection

# Bounds on the size of the kernel matrix, and of the probe.
_MAX_KNOWN = 1500
_MAX_JUNK = 500
_PENALTY = 0.1  # the ridge penalty, against a kernel whose diagonal is 1
# A flag follows the higher of this score and the scorer's. Known images score this many standard
# deviations lower here, so that junk uses up little of alpha.
_MARGIN = 0.5
_STEEP_GAIN = 1000.0  # larger than any scorer's range


class JunkLikeness(Scorer):
    """Kernel ridge regression from known images (0) to junk (1), on the outputs `sources`."""

    centre: Tensor
    spread: Tensor
    bank: Tensor
    weights: Tensor
    gain: Tensor
    offset: Tensor

    def __init__(self, sources: Iterable[str] = ("features",), junk: Batch | None = None) -> None:
        super().__init__("centre", "spread", "bank", "weights", "gain", "offset")
        self.sources, self._junk = list(sources), junk

    def fit(self, known: FittingSet) -> None:
        assert self._junk is not None
        ours = self._joined(known.take(known.sample(_MAX_KNOWN)))
        junk = self._joined(self._junk)[-_MAX_JUNK:]
        self.centre = ours.mean(0)
        deviation = ours.std(0, correction=0)
        # The floor keeps nearly constant columns from being blown up.
        self.spread = deviation + deviation.mean() / 2 + 1e-6
        self.bank = self._directions(torch.cat([ours, junk]))
        is_junk = (torch.arange(len(self.bank), device=known.device) >= len(ours)).float()
        kernel = _kernel(self.bank @ self.bank.T)
        kernel.diagonal().add_(_PENALTY)
        self.weights = torch.linalg.solve(kernel, is_junk)
        self.gain, self.offset = torch.ones(()), torch.zeros(())

    def measure(self, batch: Batch) -> Tensor:
        return _kernel(self._directions(self._joined(batch)) @ self.bank.T) @ self.weights

    def match(self, own: Tensor, scores: Tensor) -> None:
        """Take on a scorer's scale, from its `scores` and our `own` of held-out known images."""
        self._junk = None
        if len(own) < MIN_HELD_OUT:
            # Step up at a regression output of 0.5, so that only clear junk raises the score.
            self.gain, self.offset = torch.tensor(_STEEP_GAIN), torch.tensor(-_STEEP_GAIN / 2)
            return
        self.gain = scores.std() / own.std().clamp(min=1e-3)
        self.offset = scores.mean() - _MARGIN * scores.std() - self.gain * own.mean()

    def combine(self, measures: Tensor) -> Tensor:
        return self.gain * measures + self.offset

    def _directions(self, joined: Tensor) -> Tensor:
        return F.normalize((joined - self.centre) / self.spread)

    def _joined(self, batch: Batch) -> Tensor:
        return torch.cat([F.normalize(batch[name]) for name in self.sources], dim=1)


def taught_to(first: Scorer, known: FittingSet, junk: Embeddings) -> bool:
    """Give the junk to a first scorer that learns its patches, and say whether there is one.

    That scorer needs no `JunkLikeness`, in whose pooled features a small defect does not show.
    """
    if not isinstance(first, Inspection) or len(known) < MIN_HELD_OUT:
        return False
    first.look_for(patches_in(Batch(junk.outputs)).to(known.device))
    return True


def _kernel(cosines: Tensor) -> Tensor:
    """The RBF kernel exp(-|a - b|^2 / 2) of unit vectors."""
    return (cosines - 1).exp()
