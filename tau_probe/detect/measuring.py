"""A test set as a probe sees it, checked for the mistakes that would flatter the probe."""

from dataclasses import dataclass

import numpy as np
import torch

from tau_probe.core import metrics
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require
from .detector import Detector
from .fitted_images import check_finite, distinct_rows


@dataclass
class Measured:
    embeddings: Embeddings
    scores: np.ndarray  # [N, scorers]
    probabilities: np.ndarray  # of the labelled rows
    targets: np.ndarray


def measure(detector: Detector, embeddings: Embeddings, name: str) -> Measured:
    check_finite(embeddings)
    distinct_rows(embeddings)
    detector.fitted_images.check_unseen(embeddings, "test" if name == "id" else name)
    embeddings = embeddings[[i for i, label in enumerate(embeddings.labels) if label != JUNK]]
    require(len(embeddings), f"Every {name} image is labelled {JUNK}.")
    targets = detector.targets_of(
        embeddings, name, "Classes match by name. Pass new ones as --ood."
    )
    found, labelled = detector.verdicts(embeddings), targets >= 0
    probabilities = found.probabilities[labelled].numpy()
    return Measured(embeddings, found.scores.numpy(), probabilities, targets[labelled].numpy())


def classified(detector: Detector | None, test: Embeddings) -> dict[str, float]:
    """Accuracy and calibration on labelled images. A class that is not yet known is a miss."""
    known = detector.classes if detector else []
    classes = [*known, *sorted(set(filter(None, test.labels)) - set(known))]
    probabilities = np.full((len(test), len(classes)), 0 if known else 1 / len(classes), float)
    if detector and known:
        probabilities[:, : len(known)] = detector.verdicts(test).probabilities.numpy()
    number = {name: index for index, name in enumerate(classes)}
    return metrics.classification(probabilities, np.array([number[x or ""] for x in test.labels]))


def flagged_share(detector: Detector, data: Measured, scorer: int = 0) -> float | None:
    p_values = detector.p_values(torch.from_numpy(data.scores[:, scorer]), scorer)
    return None if detector.shortfall() else float(detector.flags(p_values).double().mean())
