"""The built-in scorers, and what it takes to write another."""

# ruff: noqa: F401
from .detect.batches import Batch, FittingSet
from .detect.scorers import (
    KNN,
    Blend,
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
