"""The built-in strategies, and what it takes to write another."""

# ruff: noqa: F401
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
