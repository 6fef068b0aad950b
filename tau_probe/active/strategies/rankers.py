"""Strategies that rank candidates one by one."""

import torch
from torch import Tensor

from tau_probe.core.ranks import rank_within
from .base import Candidates, Pick, Strategy


def _top(values: Tensor, budget: int, reason: str, shown: Tensor | None = None) -> list[Pick]:
    rows = values.argsort(descending=True, stable=True)[:budget]
    figures = (values if shown is None else shown)[rows].tolist()
    return [Pick(row, reason.format(f)) for row, f in zip(rows.tolist(), figures, strict=True)]


class Random(Strategy):
    """`random`: a uniform sample.

    Examples:
        >>> chooser = strategies.Random()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        return [Pick(row, "random") for row in candidates.sample(budget, generator).tolist()]


class Margin(Strategy):
    """`margin`: the smallest gaps between the two most probable classes.

    Examples:
        >>> chooser = strategies.Margin()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    needs_classes = True

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        gaps = candidates.margin()
        return _top(-gaps, budget, "among the smallest margins ({:.2f})", gaps)


class Entropy(Strategy):
    """`entropy`: the largest -sum p log p.

    Examples:
        >>> chooser = strategies.Entropy()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    needs_classes = True

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        assert candidates.probabilities is not None
        values = torch.special.entr(candidates.probabilities).sum(1)
        return _top(values, budget, "among the highest entropies ({:.2f})")


class _HighestOutput(Strategy):
    """Ranks by one output of an encoder that `scal` trained."""

    reason: str

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        assert candidates.signal is not None
        return _top(candidates.signal, budget, self.reason + " ({:.3g})")


class _ClassBalanced(Strategy):
    """SCAL's query: each predicted class's highest score, then each one's second, and so on.

    If a class runs out of candidates, the others take its share.
    """

    def choose(self, candidates: Candidates, budget: int, generator: torch.Generator) -> list[Pick]:
        assert candidates.signal is not None
        order = candidates.signal.argsort(descending=True, stable=True).cpu()
        if candidates.probabilities is None:
            classes = torch.zeros_like(order)
        else:
            classes = candidates.probabilities.argmax(1).cpu()
        ranks = rank_within(classes[order])
        chosen = ranks.argsort(stable=True)[:budget]
        return [
            Pick(row, f"number {rank + 1} in its predicted class by unfamiliarity")
            for row, rank in zip(order[chosen].tolist(), ranks[chosen].tolist(), strict=True)
        ]


class FeatureSimilarity(_ClassBalanced):
    """`featuresim`: each predicted class's highest scores in turn, by the scorer `featuresim`.

    See ["Improving Robustness and Efficiency in Active Learning with Contrastive
    Loss"](https://arxiv.org/abs/2109.06873).

    Examples:
        >>> chooser = strategies.FeatureSimilarity()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    scorer = "featuresim"


class ReconstructionError(_ClassBalanced):
    """`fre`: each predicted class's highest scores in turn, by the scorer `fre`.

    See ["Improving Robustness and Efficiency in Active Learning with Contrastive
    Loss"](https://arxiv.org/abs/2109.06873).

    Examples:
        >>> chooser = strategies.ReconstructionError()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    scorer = "fre"


class Tau(_ClassBalanced):
    """`tau`: each predicted class's highest scores in turn, by the scorer `tau`.

    See ["Improving Robustness and Efficiency in Active Learning with Contrastive
    Loss"](https://arxiv.org/abs/2109.06873).

    Examples:
        >>> chooser = strategies.Tau()
        >>> len(select(Embeddings(novel), 3, probe=feature_probe, strategy=chooser).picks)
        3
    """

    scorer = "tau"


class LearningLoss(_HighestOutput):
    """`learning-loss`: the highest predicted loss, from an encoder that `scal` trained for it.

    See ["Learning Loss for Active Learning"](https://arxiv.org/abs/1905.03677).
    """

    output = "predicted_loss"
    reason = "high predicted loss"


class Bald(_HighestOutput):
    """`bald`: the largest H(mean p) - mean H(p) over dropout passes of an encoder from `scal`.

    See ["Deep Bayesian Active Learning with Image Data"](https://arxiv.org/abs/1703.02910).
    """

    output = "bald"
    reason = "dropout passes disagree"
