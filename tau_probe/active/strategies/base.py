"""What every strategy sees and returns. It never sees a candidate's label."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Candidates:
    features: Tensor  # [N, D]
    covered: Tensor  # [L, D]: images that are labelled, or out for labelling
    probabilities: Tensor | None = None  # [N, K], given two or more classes
    signal: Tensor | None = None  # [N]: the scorer or backbone output that the strategy names
    unfamiliar: Tensor | None = None  # [N] bool: beyond nearly every held-out known image
    explore: float = 0.0

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Tensor) -> "Candidates":
        names = ("features", "probabilities", "signal", "unfamiliar")
        present = {name: value for name in names if (value := getattr(self, name)) is not None}
        return replace(self, **{name: value[rows] for name, value in present.items()})

    def covering(self, features: Tensor) -> "Candidates":
        return replace(self, covered=torch.cat([self.covered, features]))

    def sample(self, limit: int, generator: torch.Generator) -> Tensor:
        return torch.randperm(len(self), generator=generator)[:limit]

    def margin(self) -> Tensor:
        assert self.probabilities is not None
        best = self.probabilities.topk(2).values
        return best[:, 0] - best[:, 1]


class Pick(NamedTuple):
    row: int
    reason: str


@dataclass(frozen=True)
class Strategy:
    """`choose` returns `budget` distinct rows, best first. The budget never exceeds the rows."""

    choose: Callable[[Candidates, int, torch.Generator], list[Pick]]
    needs_classes: bool = False
    scorer: str | None = None  # its scores are the signal
    output: str | None = None  # this output of a trained encoder is the signal


def centred_on(features: Tensor) -> Callable[[Tensor], Tensor]:
    """Map features to unit vectors around the mean direction of these ones."""
    centre = F.normalize(features).mean(0)
    return lambda values: F.normalize(F.normalize(values) - centre)


def best_similarity(unit: Tensor, others: Tensor) -> Tensor:
    """Each row's largest cosine to `others`, or -1 if there are none."""
    if not len(others):
        return torch.full([len(unit)], -1.0)
    return torch.cat([(part @ others.T).amax(1) for part in unit.split(2048)])
