"""What a model says of known images that it was not fitted on, and how far they can be trusted."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from tau_probe.core import metrics

# A source is harder if its scores' AUROC against the others' is this many standard errors above
# one half. It is lenient: a needless threshold flags a little less, and a missing one far more.
_HARDER_BY = 1.0
_FEW_HARDER_BY = 2.0  # A harder source with too few images costs the probe its promise.


@dataclass(frozen=True)
class HeldOut:
    """Each field has one entry for each image, but for `scores`, which is [scorers, n]."""

    scores: Tensor
    logits: Tensor  # [n, classes]
    targets: Tensor  # an index into the classes, or -1
    units: Tensor  # Images with one number, such as a clip's frames, are not independent.
    sources: Tensor  # 0 for the images of the first fit, and a higher number for each later batch

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice) -> "HeldOut":
        others = (getattr(self, each.name)[rows] for each in fields(self)[1:])
        return HeldOut(self.scores[:, rows], *others)

    def joined_by(self, other: "HeldOut") -> "HeldOut":
        return HeldOut(
            torch.cat([self.scores, other.scores], 1),
            torch.cat([self.logits, other.logits]),
            torch.cat([self.targets, other.targets]),
            torch.cat([self.units, other.units + self.units.max() + 1]),
            torch.cat([self.sources, other.sources]),
        )

    def in_shared_class(self) -> Tensor:
        """Which images are of a class that another source has too.

        A class that one batch brought says nothing about that batch's camera.
        """
        shared = torch.zeros(len(self), dtype=torch.bool)
        for source in self.sources.unique():
            own = self.sources == source
            shared |= own & torch.isin(self.targets, self.targets[~own])
        return shared | (self.targets < 0)

    def harder_sources(self, needed: int) -> list[int]:
        """The sources whose images score higher than the rest, and so need their own threshold.

        `needed` is how many images a threshold takes.
        """
        shared, harder = self[self.in_shared_class()], []
        for source in shared.sources.unique().tolist():
            is_own = shared.sources == source
            own, rest = shared.scores[0, is_own].numpy(), shared.scores[0, ~is_own].numpy()
            # Only the latest source can still grow. An earlier, small one is just part of the mix.
            if not len(rest) or (len(own) < needed and source < self.sources.max()):
                continue
            # Mann and Whitney's, for two samples of one distribution.
            error = math.sqrt((len(own) + len(rest) + 1) / (12 * len(own) * len(rest)))
            margin = _HARDER_BY if len(own) >= needed else _FEW_HARDER_BY
            if metrics.auroc(rest, own) > 0.5 + margin * error:
                harder.append(source)
        return harder


def effective_count(units: Tensor) -> float:
    """Kish's: how many units of equal size would say as much as these, if each varied as one."""
    sizes = units.unique(return_counts=True)[1].double()
    return float(sizes.sum().square() / sizes.square().sum()) if len(units) else 0.0
