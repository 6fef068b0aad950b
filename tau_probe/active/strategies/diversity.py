"""Strategies that spread a batch by distance: CoreSet and BADGE."""

import torch
from torch.nn import functional as F

from tau_probe.core.neighbours import nearest_distance
from .base import Candidates, Pick, Strategy


class CoreSet(Strategy):
    """`coreset`: k-centre greedy: always the candidate farthest from everything covered.

    See ["Active Learning for Convolutional Neural Networks: A Core-Set
    Approach"](https://arxiv.org/abs/1708.00489).

    Examples:
        >>> chooser = strategies.CoreSet()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        features = candidates.features
        lengths = features.square().sum(1)
        distances = nearest_distance(features, candidates.covered).square()  # squared throughout
        picks: list[Pick] = []
        for _ in range(budget):
            starting = not picks and not len(candidates.covered)
            row = int(candidates.sample(1, generator) if starting else distances.argmax())
            picks.append(Pick(row, "starting point" if starting else "farthest from every label"))
            distances = distances.minimum(lengths - 2 * (features @ features[row]) + lengths[row])
            distances[row] = -torch.inf
        return picks


class Badge(Strategy):
    """`badge`: k-means++ seeding on the last layer's gradients at the predicted labels.

    A gradient is the outer product of a residual and a feature, so its distances need only those.
    See ["Deep Batch Active Learning by Diverse, Uncertain Gradient Lower
    Bounds"](https://arxiv.org/abs/1906.03671).

    Examples:
        >>> chooser = strategies.Badge()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    needs_classes = True

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        assert candidates.probabilities is not None
        features, probabilities = candidates.features, candidates.probabilities
        residuals = probabilities - F.one_hot(probabilities.argmax(1), probabilities.shape[1])
        lengths = residuals.square().sum(1) * features.square().sum(1)
        distances = torch.full_like(lengths, torch.inf)  # squared, to the nearest pick
        free = torch.ones(len(lengths))
        rows: list[int] = []
        for _ in range(budget):
            if rows:
                weights = distances.clamp(min=1e-20).cpu() * free
                row = int(torch.multinomial(weights, 1, generator=generator))
            else:
                row = int(lengths.argmax())
            rows.append(row)
            free[row] = 0
            products = (residuals @ residuals[row]) * (features @ features[row])
            distances = distances.minimum(lengths - 2 * products + lengths[row])
        return [Pick(row, "large gradient, unlike the other picks") for row in rows]
