"""Scorers turn embeddings into one number an image. To add one, write a file and a line here."""

from collections.abc import Iterable

from tau_probe.core.registry import Registry
from .auto import Auto
from .base import Scorer
from .fdbd import FDBD
from .featuresim import FeatureSimilarity
from .fre import ReconstructionError, UnitReconstructionError
from .from_logits import Energy, Entropy, MaxSoftmax
from .inspection import Inspection
from .knn import KNN
from .mahalanobis import Mahalanobis
from .nnguide import NNGuide
from .patch import Patch, PatchFRE
from .tau import Tau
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
