"""The built-in strategies, and what it takes to write another."""

from .active.strategies import (
    Auto,
    Badge,
    Bald,
    CoreSet,
    Entropy,
    FeatureSimilarity,
    Herding,
    LearningLoss,
    Margin,
    Random,
    ReconstructionError,
    Strategy,
    Tau,
    register,
)
from .active.strategies.base import Candidates, Pick

__all__ = [
    "Auto",
    "Badge",
    "Bald",
    "Candidates",
    "CoreSet",
    "Entropy",
    "FeatureSimilarity",
    "Herding",
    "LearningLoss",
    "Margin",
    "Pick",
    "Random",
    "ReconstructionError",
    "Strategy",
    "Tau",
    "register",
]
