"""Herding: cover the pool, weighting each image by how unsure the classifier is of it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require
from .base import Candidates, Pick, Strategy, best_similarity, centred_on

_SAMPLE = 10_000  # The kernel between these takes 400 MB.
_PICKS_A_SAMPLE = 2000
_REFRESHED_AT_ONCE = 64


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
        return herd(compacted(candidates, self.dimensions, generator), budget, generator)


def compacted(candidates: Candidates, dimensions: int, generator: torch.Generator) -> Candidates:
    """Unit vectors on the pool's main axes, where distance follows class more than detail."""
    sample = candidates.features[candidates.sample(_SAMPLE, generator)]
    centred = centred_on(sample)
    axes = _principal_axes(centred(sample), dimensions, generator)

    def project(features: Tensor) -> Tensor:
        return torch.cat([F.normalize(centred(part) @ axes) for part in features.split(8192)])

    return replace(
        candidates, features=project(candidates.features), covered=project(candidates.covered)
    )


def _principal_axes(centred: Tensor, count: int, generator: torch.Generator) -> Tensor:
    # torch.svd_lowrank does this too, but draws from the caller's global generator.
    axes = torch.randn(centred.shape[1], min(count, centred.shape[1]), generator=generator)
    axes = axes.to(centred)
    for _ in range(3):
        axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
    return axes


def herd(candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
    """On unit features. A large pool is stood in for by random samples of it."""
    doubt = candidates.features.new_ones(len(candidates))
    if candidates.probabilities is not None:
        doubt = (1 - candidates.margin()).clamp(min=1e-3)
    picks: list[Pick] = []
    free = torch.ones(len(candidates), dtype=torch.bool)
    while len(picks) < budget:
        order = candidates.sample(len(candidates), generator)
        rows = order[free[order]][:_SAMPLE]
        unit = candidates.features[rows]
        covered = torch.cat([candidates.covered, candidates.features[~free]])
        coverage = _kernel(best_similarity(unit, covered)) * bool(len(covered))
        count = min(budget - len(picks), _PICKS_A_SAMPLE)
        chosen = rows[lazy_greedy(_kernel(unit @ unit.T), doubt[rows], coverage, count)]
        free[chosen] = False
        for row, its_doubt in zip(chosen.tolist(), doubt[chosen].tolist(), strict=True):
            unsure = candidates.probabilities is not None and its_doubt > 0.5
            reason = "typical of a region with few labels"
            picks.append(Pick(row, reason + (", and between two classes" if unsure else "")))
    return picks


def _kernel(cosines: Tensor) -> Tensor:
    return cosines.mul_(2).sub_(2).exp_()


def lazy_greedy(kernel: Tensor, weights: Tensor, coverage: Tensor, budget: int) -> list[int]:
    """A gain only falls as coverage grows, so an old one is a bound and few need refreshing."""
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
