"""Scorers turn embeddings into one number an image. To add one, write a file and a line here."""

from collections.abc import Sequence

from tau_probe.core.errors import TauProbeError

from .base import Known, Scorer
from .blend import Blend
from .featuresim import FeatureSimilarity
from .fre import ReconstructionError, UnitReconstructionError
from .from_logits import Energy, Entropy, MaxSoftmax
from .knn import NearestNeighbours
from .mahalanobis import Mahalanobis
from .tau import EncoderTau, Tau
from .tau_linear import LinearTau
from .whitened_cosine import WhitenedCosine

SCORERS: dict[str, type[Scorer]] = {
    "auto": Blend,
    "tau": Tau,
    "tau-linear": LinearTau,
    "featuresim": FeatureSimilarity,
    "fre": ReconstructionError,
    "fre-z": UnitReconstructionError,
    "knn": NearestNeighbours,
    "mahalanobis": Mahalanobis,
    "whitened-cosine": WhitenedCosine,
    "msp": MaxSoftmax,
    "energy": Energy,
    "entropy": Entropy,
}
# What a saved probe may name. One user-facing name can fit as more than one kind.
KINDS: dict[str, type[Scorer]] = {**SCORERS, "tau-encoder": EncoderTau}


def parse_names(scorer: str | Sequence[str]) -> list[str]:
    listed = scorer.split(",") if isinstance(scorer, str) else scorer
    names = list(dict.fromkeys(name.strip() for name in listed if name.strip()))
    unknown = [name for name in names if name not in SCORERS]
    if unknown or not names:
        raise TauProbeError(
            f"Unknown scorer {(unknown or [''])[0]!r}. Choose from {', '.join(SCORERS)}."
        )
    return names


def suited(name: str, known: Known) -> Scorer:
    """An unfitted scorer set up for this data, or an error that says what it needs."""
    needed = SCORERS[name].needs.classes
    if known.classes < needed:
        raise TauProbeError(
            f"{name} needs at least {needed} labelled classes, and the data has {known.classes}. "
            "Add class folders or labels, or use `auto`."
        )
    return SCORERS[name].suited_to(known)
