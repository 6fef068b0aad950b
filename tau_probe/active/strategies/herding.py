"""Herding: cover the pool, weighting each image by how unsure the classifier is of it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require
from tau_probe.core.linear_algebra import approximate_principal_axes, centred_on
from tau_probe.core.neighbours import best_similarity
from .base import Candidates, Pick, Strategy

_SAMPLE = 10_000  # The kernel between these takes 400 MB.
_PICKS_PER_SAMPLE = 2000  # Then a new sample is drawn, before the best of this one is used up.
_REFRESHED_AT_ONCE = 64  # gains; one matrix product is quicker than that many separate ones
_ROWS_AT_ONCE = 8192  # a bound on memory
_MIN_UNCERTAINTY = 1e-3  # so that coverage still decides where the classifier is sure of everything


class Herding(Strategy):
    """`herding`: greedily the largest sum_n U(n) max(k(x, n) - m(n), 0).

    k is an RBF kernel, m(n) the best k from n to anything covered, and U one less the margin. See
    "Uncertainty Herding: One Active Learning Method for All Label Budgets"
    (https://arxiv.org/abs/2412.20644).

    Args:
        dimensions: How many of the pool's principal axes the kernel sees.

    Examples:
        >>> chooser = strategies.Herding()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    def __init__(self, dimensions: int = 64) -> None:
        require(dimensions >= 1, "Herding needs at least 1 dimension.")
        self.dimensions = dimensions

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        return herd(projected(candidates, self.dimensions, generator), budget, generator)


def projected(candidates: Candidates, dimensions: int, generator: torch.Generator) -> Candidates:
    """Unit vectors on the pool's principal axes, where distance follows class more than detail."""
    sample = candidates.features[candidates.sample(_SAMPLE, generator)]
    centred = centred_on(sample)
    axes = approximate_principal_axes(centred(sample), dimensions, generator)

    def project(features: Tensor) -> Tensor:
        parts = features.split(_ROWS_AT_ONCE)
        return torch.cat([F.normalize(centred(part) @ axes) for part in parts])

    return replace(
        candidates, features=project(candidates.features), covered=project(candidates.covered)
    )


def herd(candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
    """Pick from unit features. A large pool is represented by random samples of it."""
    uncertainty = candidates.features.new_ones(len(candidates))
    if candidates.probabilities is not None:
        uncertainty = (1 - candidates.margin()).clamp(min=_MIN_UNCERTAINTY)
    picks: list[Pick] = []
    free = torch.ones(len(candidates), dtype=torch.bool)
    while len(picks) < budget:
        order = candidates.sample(len(candidates), generator)
        rows = order[free[order]][:_SAMPLE]
        unit = candidates.features[rows]
        covered = torch.cat([candidates.covered, candidates.features[~free]])
        if len(covered):
            coverage = _kernel(best_similarity(unit, covered))
        else:
            coverage = unit.new_zeros(len(unit))
        count = min(budget - len(picks), _PICKS_PER_SAMPLE)
        chosen = rows[lazy_greedy(_kernel(unit @ unit.T), uncertainty[rows], coverage, count)]
        free[chosen] = False
        # The reason claims no doubt: the weights are not the confidence that is shown beside it.
        picks += [Pick(row, "typical of a region with few labels") for row in chosen.tolist()]
    return picks


def _kernel(cosines: Tensor) -> Tensor:
    """The RBF kernel exp(-|a - b|^2) of unit vectors, in place."""
    return cosines.mul_(2).sub_(2).exp_()


def lazy_greedy(kernel: Tensor, weights: Tensor, coverage: Tensor, budget: int) -> list[int]:
    """Greedy maximum coverage. A row's gain only falls as coverage grows, so its last value is an
    upper bound, and only the highest few need to be computed again.
    """
    gains = torch.full_like(weights, torch.inf)
    rows: list[int] = []
    for _ in range(budget):
        fresh = torch.zeros_like(gains, dtype=torch.bool)
        while not fresh[gains.argmax()]:
            stale = gains.topk(min(_REFRESHED_AT_ONCE, len(gains) - len(rows))).indices
            stale = torch.cat([stale, gains.argmax()[None]])  # topk may leave it out of a tie
            gains[stale] = kernel[stale].sub_(coverage).clamp_(min=0) @ weights
            fresh[stale] = True
        rows.append(int(gains.argmax()))
        gains[rows[-1]] = -1
        coverage = coverage.maximum(kernel[rows[-1]])
    return rows
