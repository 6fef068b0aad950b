"""What every strategy sees and returns. It never sees a candidate's label."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Candidates:
    """The N images that a strategy may pick, and the L that are covered already."""

    features: Tensor  # [N, D]
    covered: Tensor  # [L, D]: images that are labelled, or out for labelling
    probabilities: Tensor | None = None  # [N, K], given two or more classes
    signal: Tensor | None = None  # [N]: the scorer or backbone output that the strategy names
    unfamiliar: Tensor | None = None  # [N] bool: beyond nearly every held-out known image
    unseen: float = 0.0  # the estimated share of the pool whose classes have no label yet
    known: Tensor = field(default_factory=lambda: torch.empty(0))  # [_, D]: fitted on, as a class
    junk: Tensor = field(default_factory=lambda: torch.empty(0))  # [_, D]: labelled as junk

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Tensor) -> "Candidates":
        names = ("features", "probabilities", "signal", "unfamiliar")
        present = {name: value for name in names if (value := getattr(self, name)) is not None}
        return replace(self, **{name: value[rows] for name, value in present.items()})

    def to(self, device: torch.device) -> "Candidates":
        moved: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **moved)

    def covering(self, features: Tensor) -> "Candidates":
        return replace(self, covered=torch.cat([self.covered, features]))

    def sample(self, limit: int, generator: torch.Generator) -> Tensor:
        return torch.randperm(len(self), generator=generator)[:limit]

    def margin(self) -> Tensor:
        assert self.probabilities is not None
        best = self.probabilities.topk(2).values
        return best[:, 0] - best[:, 1]


class Pick(NamedTuple):
    """A row of the candidates, and why it was chosen."""

    row: int
    reason: str


class Strategy:
    """The base of every strategy: write `choose`. Settings are constructor arguments.

    Attributes:
        needs_classes: Without two or more classes, the batch is random instead.
        scorer: The scorer whose scores are `candidates.signal`.
        output: The output of a trained encoder that is `candidates.signal`.
        explore: If set, `candidates.unfamiliar` is filled in, and this share may go to them.

    Examples:
        >>> class Longest(strategies.Strategy):
        ...     def choose(self, candidates, budget, generator):
        ...         rows = candidates.features.norm(dim=1).topk(budget).indices
        ...         return [strategies.Pick(int(row), "long") for row in rows]
        >>> select(Embeddings(features), 2, strategy=Longest()).picks[0].reason
        'long'
    """

    needs_classes = False
    scorer: str | None = None
    output: str | None = None
    explore: float | None = None

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        """`budget` distinct rows, best first. The budget never exceeds the candidates."""
        raise NotImplementedError


def centred_on(features: Tensor) -> Callable[[Tensor], Tensor]:
    """Map features to unit vectors around the mean direction of these ones."""
    centre = F.normalize(features).mean(0)
    return lambda values: F.normalize(F.normalize(values) - centre)


def best_similarity(unit: Tensor, others: Tensor) -> Tensor:
    """Each row's largest cosine to `others`, or -1 if there are none."""
    if not len(others):
        return unit.new_full([len(unit)], -1.0)
    return torch.cat([(part @ others.T).amax(1) for part in unit.split(2048)])
