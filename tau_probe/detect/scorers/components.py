"""The component scores that `auto` and `tau` standardise and sum."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from tau_probe.core.clusters import stand_in_classes
from tau_probe.detect.batches import Batch, FittingSet
from .base import MIN_HELD_OUT, Scorer
from .from_logits import Energy
from .knn import KNN
from .residual import Residual
from .ridge import Ridge

_MAX_BANK_VALUES = 2**22  # 16 MB of known features: a bound on the probe's size
_MAX_CLUSTERED = 4096  # a bound on time
# In standard deviations. Huge activations have a very low energy, which must not cancel the other
# components' high scores.
_LOWEST_STANDARDISED = -2.0
# How `summary` shows the components whose stored names do not explain themselves.
_TITLES = {
    "claim": "maximum ridge output",
    "misfit": "distance to one-hot",
    "nearest": "1-NN",
    "neighbours": "5-NN",
    "residual": "PCA residual",
    "damage": "degradation",
}


class ComponentScorer(Scorer):
    """`measure` gives the component scores [N, components], and `tune` standardises them.

    `signs` lists the components' names. Probes store those, so a name's meaning never changes: add
    a new one instead. With `clusters`, that many k-means clusters stand in for the classes.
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
        self.others = nn.ModuleDict({name: others[name] for name in others if name in self.signs})

    @property
    def inputs(self) -> set[str]:
        return self.ridge.inputs

    def fit(self, known: FittingSet) -> None:
        self.ridge.fit(_clustered(known, self.clusters) if self.clusters else known)
        rows = known.sample(max(_MAX_BANK_VALUES // known.features.shape[1], 2 * known.classes))
        bank = FittingSet({"features": known.features}, known.targets, known.classes).take(rows)
        for part in self.others.values():
            part.fit(bank)  # type: ignore[operator]

    def components(self, batch: Batch) -> dict[str, Tensor]:
        found = dict(zip(self.ridge.names, self.ridge.measure(batch).unbind(1), strict=True))
        return found | {name: part(batch) for name, part in self.others.items()}

    def measure(self, batch: Batch) -> Tensor:
        found = self.components(batch)
        return torch.stack([found[name] for name in self.signs], dim=1)

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        if len(measures) >= MIN_HELD_OUT:
            self.offsets, self.spreads = measures.mean(0), measures.std(0).clamp(min=1e-4)

    def standardised(self, measures: Tensor) -> Tensor:
        return ((measures - self.offsets) / self.spreads).clamp(min=_LOWEST_STANDARDISED)

    def described(self, weights: Tensor, how: str) -> str:
        shares = (weights / weights.sum().clamp(min=1e-12)).tolist()
        ranked = sorted(zip(shares, self.signs, strict=True), reverse=True)
        listed = ", ".join(f"{_TITLES.get(name, name)} {share:.0%}" for share, name in ranked)
        inputs = " and ".join(sorted(self.inputs))
        clustered = f", in {self.clusters} clusters" if self.clusters else ""
        return f"{listed}; {how}; on {inputs}{clustered}"


def _clustered(known: FittingSet, count: int) -> FittingSet:
    """A sample, labelled by its clusters."""
    sample = known.take(known.sample(_MAX_CLUSTERED))
    centres, labels = stand_in_classes(sample.features, count)
    return replace(sample, targets=labels.cpu(), classes=len(centres))
