"""What every strategy sees and returns. It never sees a candidate's label."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Candidates:
    """The N images that a strategy may pick, and the L that are covered already."""

    features: Tensor  # [N, D]
    covered: Tensor  # [L, D]: images that are labelled, or out for labelling
    probabilities: Tensor | None = None  # [N, K], given two or more classes
    signal: Tensor | None = None  # [N]: the scorer or backbone output that the strategy names
    unfamiliar: Tensor | None = None  # [N] bool: above nearly every held-out known image
    unseen: float = 0.0  # the estimated share of the pool whose classes have no label yet
    known: Tensor = field(default_factory=lambda: torch.empty(0))  # [_, D]: fitted on, as a class
    junk: Tensor = field(default_factory=lambda: torch.empty(0))  # [_, D]: labelled as junk
    moment: Tensor | None = None  # [N], from `moments_of`: no two picks may show the same one

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Tensor) -> "Candidates":
        per_row: dict[str, Any] = {}
        for name in ("features", "probabilities", "signal", "unfamiliar", "moment"):
            value = getattr(self, name)
            if value is not None:
                per_row[name] = value[rows]
        return replace(self, **per_row)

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
