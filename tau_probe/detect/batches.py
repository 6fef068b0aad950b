"""What a scorer is given: a backbone's outputs, and while fitting, their classes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Outputs
from tau_probe.core.ranks import rank_within

CLASS_LOGITS, PREDICTED = "class_logits", "predicted_class"


@dataclass(frozen=True)
class Batch:
    """N images as a backbone sees them. `batch["stages"]` gives any output by name."""

    outputs: Outputs

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, name: str) -> Tensor:
        return self.outputs[name]

    def __contains__(self, name: str) -> bool:
        return name in self.outputs

    @property
    def features(self) -> Tensor:
        """The pooled features, float32 [N, D]."""
        return self["features"]

    @cached_property
    def unit(self) -> Tensor:
        """The features at unit length, worked out once for all the scorers."""
        return F.normalize(self.features)

    @property
    def device(self) -> torch.device:
        return self.features.device

    def to(self, device: torch.device) -> Self:
        return replace(self, outputs={name: v.to(device) for name, v in self.outputs.items()})

    @property
    def class_logits(self) -> Tensor:
        """The detector's classifier before its temperature, [N, K]. It needs labels."""
        return self[CLASS_LOGITS]

    @property
    def predicted(self) -> Tensor:
        """Each image's predicted class, int64 [N]; 0 without labels."""
        if PREDICTED in self:
            return self[PREDICTED]
        if CLASS_LOGITS in self:
            return self.class_logits.argmax(1)
        return torch.zeros_like(self.features[:, 0], dtype=torch.long)


@dataclass(frozen=True)
class FittingSet(Batch):
    """The images to fit on.

    Attributes:
        targets: Each image's class, int64 [N] on the CPU; all 0 without labels.
        classes: How many classes there are; 0 without labels.
        seed: The source of every random choice.
        head: In `fit`, given labels, the classifier's weight [K, D] and bias [K].
        guessed: If only some images have labels, a mask of the others. Their `targets` are the
            classes that the labels predict for them.
    """

    targets: Tensor
    classes: int
    seed: int = 0
    head: tuple[Tensor, Tensor] | None = None
    guessed: Tensor | None = None

    @property
    def is_labelled(self) -> Tensor:
        """Which rows' targets are their own labels. Where none has one, all count."""
        return torch.ones(len(self), dtype=torch.bool) if self.guessed is None else ~self.guessed

    def take(self, rows: Tensor) -> "FittingSet":
        """These rows alone."""
        outputs = {name: value[rows] for name, value in self.outputs.items()}
        guessed = None if self.guessed is None else self.guessed[rows]
        return replace(self, outputs=outputs, targets=self.targets[rows], guessed=guessed)

    def labelled(self) -> "FittingSet":
        """The rows that a classifier may learn from."""
        return self if self.guessed is None else self.take(~self.guessed)

    def generator(self) -> torch.Generator:
        """A new generator, seeded with `seed`."""
        return torch.Generator().manual_seed(self.seed)

    def sample(self, limit: int, among: Tensor | None = None) -> Tensor:
        """At most `limit` rows in their order, from each class in turn so that none is lost."""
        rows = torch.arange(len(self)) if among is None else among
        shuffled = rows[torch.randperm(len(rows), generator=self.generator())]
        shuffled = shuffled[(~self.is_labelled[shuffled]).argsort(stable=True)]
        turn = rank_within(self.targets[shuffled])
        return shuffled[turn.argsort(stable=True)[:limit]].sort().values
