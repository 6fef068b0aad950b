"""Scorers turn embeddings into one number an image. To add one, write a file and a line here."""

from collections.abc import Iterable

from tau_probe.core.registry import Registry
from .auto import Auto
from .base import Scorer
from .blend import Blend
from .fdbd import FDBD
from .featuresim import FeatureSimilarity
from .fre import ReconstructionError, UnitReconstructionError
from .from_logits import Energy, Entropy, MaxSoftmax
from .inspection import Inspection
from .knn import KNN
from .mahalanobis import Mahalanobis
from .negatives import NegativeNames
from .nnguide import NNGuide
from .patch import Patch, PatchFRE
from .tau import EncoderTau, Tau
from .tau_blend import TauBlend
from .tau_linear import LinearTau
from .vim import ViM
from .whitened_cosine import WhitenedCosine

SCORERS = Registry(
    Scorer,
    {
        "auto": Auto,
        "tau": Tau,
        "tau-linear": LinearTau,
        "featuresim": FeatureSimilarity,
        "fre": ReconstructionError,
        "fre-z": UnitReconstructionError,
        "knn": KNN,
        "mahalanobis": Mahalanobis,
        "whitened-cosine": WhitenedCosine,
        "vim": ViM,
        "nnguide": NNGuide,
        "fdbd": FDBD,
        "msp": MaxSoftmax,
        "energy": Energy,
        "entropy": Entropy,
        "patch": Patch,
        "patch-fre": PatchFRE,
        "inspect": Inspection,
    },
)
# Kinds that a saved probe may name, and that a user may not: one name can fit as several kinds.
STORED_ONLY: dict[str, type[Scorer]] = {
    "tau-encoder": EncoderTau,
    "auto-1": Blend,
    "tau-1": TauBlend,
    "negatives": NegativeNames,
}
# Version 1 kinds whose names have since passed to another class, and the kinds that they are now.
RENAMED_SINCE_V1: dict[str, str] = {"auto": "auto-1", "tau": "tau-1"}

ScorerChoice = str | Scorer | Iterable[str | Scorer]


def register(name: str, kind: type[Scorer]) -> None:
    """Name a scorer class, so that `scorer=` takes the name and saved probes that hold it load.

    Args:
        name: Letters, digits, `-` and `_`.
        kind: A subclass of `Scorer`.

    Examples:
        >>> class Largest(scorers.Scorer):
        ...     def forward(self, batch):
        ...         return batch.features.amax(1)
        >>> scorers.register("largest", Largest)
        >>> list(Detector("largest,knn:k=3").scorers)
        ['largest', 'knn']
    """
    SCORERS.register(name, kind)
