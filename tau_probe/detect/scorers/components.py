"""Several signs that an image is unfamiliar, on one scale. `auto` and `tau` weigh them."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer
from .from_logits import Energy
from .knn import KNN
from .residual import Residual
from .ridge import Ridge

MIN_HELD_OUT = 4
_BANK_NUMBERS = 2**22
_MAX_CLUSTERED, _CLUSTERING_ROUNDS = 4096, 15
# Huge activations have a very low energy, which must not outvote the other signs' alarm.
_MOST_FAMILIAR = -2.0


class Evidence(Scorer):
    """`measure` gives the named `signs`, [N, signs]; `tune` learns their held-out spread.

    Saved probes name the signs, so a sign's meaning never changes: add a new one instead.
    With `clusters`, that many k-means clusters stand in for the classes.
    """

    offsets: Tensor
    spreads: Tensor

    def __init__(self, signs: Iterable[str], inner: str | None, clusters: int = 0) -> None:
        super().__init__("offsets", "spreads")
        self.signs, self.inner, self.clusters = list(signs), inner, clusters
        self.offsets, self.spreads = torch.zeros(len(self.signs)), torch.ones(len(self.signs))
        self.ridge = Ridge(inner, labelled="cosine" in self.signs)
        others = {
            "nearest": KNN(k=1),
            "neighbours": KNN(k=5, centred=True),
            "residual": Residual(),
            "energy": Energy(),
        }
        self.others = nn.ModuleDict({n: part for n, part in others.items() if n in self.signs})

    @property
    def inputs(self) -> set[str]:
        return self.ridge.inputs

    def fit(self, known: FittingSet) -> None:
        self.ridge.fit(_clustered(known, self.clusters) if self.clusters else known)
        rows = known.sample(max(_BANK_NUMBERS // known.features.shape[1], 2 * known.classes))
        bank = FittingSet({"features": known.features}, known.targets, known.classes).take(rows)
        for part in self.others.values():
            part.fit(bank)  # type: ignore[operator]

    def by_name(self, batch: Batch) -> dict[str, Tensor]:
        found = dict(zip(self.ridge.names, self.ridge.measure(batch).unbind(1), strict=True))
        return found | {name: part(batch) for name, part in self.others.items()}

    def measure(self, batch: Batch) -> Tensor:
        found = self.by_name(batch)
        return torch.stack([found[name] for name in self.signs], dim=1)

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        if len(measures) >= MIN_HELD_OUT:
            self.offsets, self.spreads = measures.mean(0), measures.std(0).clamp(min=1e-4)

    def standardised(self, measures: Tensor) -> Tensor:
        return ((measures - self.offsets) / self.spreads).clamp(min=_MOST_FAMILIAR)

    def described(self, weights: Tensor, how: str) -> str:
        shares = zip((weights / weights.sum().clamp(min=1e-12)).tolist(), self.signs, strict=True)
        listed = ", ".join(f"{name} {share:.0%}" for share, name in sorted(shares, reverse=True))
        clustered = f", in {self.clusters} clusters" if self.clusters else ""
        return f"{listed}; {how}; on {' and '.join(sorted(self.inputs))}{clustered}"


def _clustered(known: FittingSet, count: int) -> FittingSet:
    """A sample, labelled by k-means on the cosines between centred features."""
    sample = known.take(known.sample(_MAX_CLUSTERED))
    unit = F.normalize(sample.features)
    unit = F.normalize(unit - unit.mean(0))
    centres = unit[torch.randperm(len(unit), generator=known.generator())[:count]]
    for _ in range(_CLUSTERING_ROUNDS):
        found, targets = (unit @ centres.T).argmax(1).unique(return_inverse=True)
        centres = F.normalize(F.one_hot(targets).T.float() @ unit)
    return replace(sample, targets=targets.cpu(), classes=len(found))
