"""What every scorer is. A higher score always means more unfamiliar."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tau_probe.core.embeddings import Outputs
from tau_probe.core.ranks import rank_within

CLASS_LOGITS = "class_logits"  # the probe's classifier, which scorers receive as one more output
MAX_BANK_ROWS = 20_000


@dataclass(frozen=True)
class Known:
    """The images to fit on. Without labels, `classes` is 0 and every target is 0."""

    outputs: Outputs
    targets: Tensor
    classes: int
    seed: int = 0

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor) -> "Known":
        outputs = {name: value[rows] for name, value in self.outputs.items()}
        return Known(outputs, self.targets[rows], self.classes, self.seed)

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def sample(self, limit: int) -> Tensor:
        """At most `limit` rows in their order, from each class in turn so that none is lost."""
        shuffled = torch.randperm(len(self), generator=self.generator())
        turn = rank_within(self.targets[shuffled])
        return shuffled[turn.argsort(stable=True)[:limit]].sort().values

    def at_most(self, limit: int) -> "Known":
        return self if len(self) <= limit else self[self.sample(limit)]


@dataclass(frozen=True)
class Needs:
    classes: int = 0  # the fewest labelled classes that it can fit on
    outputs: tuple[str, ...] = ()  # backbone outputs that it uses where they exist
    views: bool = False  # whether it trains on augmented views


class Fitted(nn.Module):
    """A module whose state is tensors of shapes that only fitting decides."""

    def __init__(self, *state: str) -> None:
        super().__init__()
        for name in state:
            self.register_buffer(name, torch.empty(0))

    def restore(self, tensors: Outputs) -> None:
        for name in self.state_dict():
            owner, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(owner), leaf, tensors[name])


class Scorer(Fitted):
    """Fit on known images, then map outputs to [N] scores.

    A scorer that must learn from images it has not memorised splits in two: `measure`, which is
    refitted for each fold, and `combine`, which `tune` sets once from the held-out measures.
    """

    needs: ClassVar[Needs] = Needs()
    settings: dict[str, Any] = {}  # noqa: RUF012  # JSON arguments that rebuild it; never mutated

    @classmethod
    def suited_to(cls, known: Known) -> "Scorer":
        return cls()

    @property
    def inputs(self) -> set[str]:
        """The backbone outputs that scoring reads."""
        return {"features"}

    def fit(self, known: Known) -> None:
        """Nothing to fit, unless a subclass says so."""

    def measure(self, outputs: Outputs) -> Tensor:
        raise NotImplementedError

    def tune(self, held_out: Known, measures: Tensor, view_measures: Tensor | None) -> None:
        """Nothing to tune, unless a subclass says so."""

    def combine(self, measures: Tensor) -> Tensor:
        return measures

    def forward(self, outputs: Outputs) -> Tensor:
        return self.combine(self.measure(outputs))


def predicted_class(outputs: Outputs) -> Tensor:
    if CLASS_LOGITS in outputs:
        return outputs[CLASS_LOGITS].argmax(1)
    return torch.zeros_like(outputs["features"][:, 0], dtype=torch.long)
