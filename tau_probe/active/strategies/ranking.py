"""Strategies that rank candidates one by one."""

import torch
from torch import Tensor

from tau_probe.core.ranks import rank_within

from .base import Candidates, Pick


def _top(values: Tensor, budget: int, reason: str, shown: Tensor | None = None) -> list[Pick]:
    rows = values.argsort(descending=True, stable=True)[:budget].tolist()
    return [
        Pick(row, reason.format(float((values if shown is None else shown)[row]))) for row in rows
    ]


def random(candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
    return [Pick(row, "random") for row in candidates.sample(budget, generator).tolist()]


def margin(candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
    gaps = candidates.margin()
    return _top(-gaps, budget, "two classes are close (margin {:.2f})", gaps)


def entropy(candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
    assert candidates.probabilities is not None
    values = torch.special.entr(candidates.probabilities).sum(1)
    return _top(values, budget, "uncertain prediction (entropy {:.2f})")


def highest_signal(
    reason: str, candidates: Candidates, budget: int, generator: torch.Generator
) -> list[Pick]:
    assert candidates.signal is not None
    return _top(candidates.signal, budget, reason + " ({:.3g})")


def class_balanced(candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
    """SCAL's query: each predicted class's highest score, then each one's second, and so on.

    A class with too few candidates thereby passes its share on.
    """
    assert candidates.signal is not None
    order = candidates.signal.argsort(descending=True, stable=True)
    known = candidates.probabilities
    ranks = rank_within(torch.zeros_like(order) if known is None else known.argmax(1)[order])
    return [
        Pick(int(order[i]), f"number {int(ranks[i]) + 1} in its predicted class by unfamiliarity")
        for i in ranks.argsort(stable=True)[:budget]
    ]
