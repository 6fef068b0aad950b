"""The built-in scorers, and what it takes to write another."""

from .detect.batches import Batch, FittingSet
from .detect.scorers import (
    KNN,
    Auto,
    Energy,
    Entropy,
    FeatureSimilarity,
    Inspection,
    LinearTau,
    Mahalanobis,
    MaxSoftmax,
    Patch,
    PatchFRE,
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
    "Inspection",
    "LinearTau",
    "Mahalanobis",
    "MaxSoftmax",
    "Patch",
    "PatchFRE",
    "ReconstructionError",
    "Scorer",
    "Tau",
    "UnitReconstructionError",
    "WhitenedCosine",
    "register",
]
