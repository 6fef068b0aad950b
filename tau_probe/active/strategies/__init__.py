"""Strategies choose which candidates to label. To add one, write a class and a line here."""

from tau_probe.core.registry import Registry
from .auto import Auto
from .base import Strategy
from .diversity import Badge, CoreSet
from .herding import Herding
from .rankers import (
    Bald,
    Entropy,
    FeatureSimilarity,
    LearningLoss,
    Margin,
    Random,
    ReconstructionError,
    Tau,
)

STRATEGIES = Registry(
    Strategy,
    {
        "auto": Auto,
        "featuresim": FeatureSimilarity,
        "fre": ReconstructionError,
        "tau": Tau,
        "herding": Herding,
        "margin": Margin,
        "entropy": Entropy,
        "badge": Badge,
        "coreset": CoreSet,
        "random": Random,
        "learning-loss": LearningLoss,
        "bald": Bald,
    },
)
StrategyChoice = str | Strategy


def register(name: str, kind: type[Strategy]) -> None:
    """Name a subclass of `Strategy`, so that `strategy=` takes the name, with any settings.

    Examples:
        >>> class Narrow(strategies.Herding): ...
        >>> strategies.register("narrow", Narrow)
        >>> select(Embeddings(features), 2, strategy="narrow:dimensions=4").picks[0].picked
        'narrow'
    """
    STRATEGIES.register(name, kind)
