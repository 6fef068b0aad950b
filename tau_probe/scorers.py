"""The built-in scorers, and what it takes to write another."""

from .detect.batches import Batch, FittingSet
from .detect.scorers import (
    KNN,
    Auto,
    Energy,
    Entropy,
    FeatureSimilarity,
    LinearTau,
    Mahalanobis,
    MaxSoftmax,
    ReconstructionError,
    Scorer,
    Tau,
    UnitReconstructionError,
    WhitenedCosine,
    register,
)

__all__ = [
    "KNN",
    "Auto",
    "Batch",
    "Energy",
    "Entropy",
    "FeatureSimilarity",
    "FittingSet",
    "LinearTau",
    "Mahalanobis",
    "MaxSoftmax",
    "ReconstructionError",
    "Scorer",
    "Tau",
    "UnitReconstructionError",
    "WhitenedCosine",
    "register",
]
