"""A test set as a probe sees it, checked for the mistakes that would flatter the probe."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tau_probe.core import metrics
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require
from .conformal.p_values import counts_by_class
from .detector import Detector
from .fitted_images import check_finite, distinct_rows
from .scores import Verdicts

_CURVE_POINTS = 20


@dataclass
class Measured:
    embeddings: Embeddings
    scores: np.ndarray  # [N, scorers]
    probabilities: np.ndarray  # of the labelled rows
    targets: np.ndarray
    verdicts: Verdicts
    labelled: torch.Tensor


def measure(
    detector: Detector, embeddings: Embeddings, name: str, *, unfamiliar: bool = False
) -> Measured:
    check_finite(embeddings)
    distinct_rows(embeddings)
    detector.fitted_images.check_unseen(embeddings, "test" if name == "id" else name)
    embeddings = embeddings[[i for i, label in enumerate(embeddings.labels) if label != JUNK]]
    require(len(embeddings), f"Every {name} image is labelled {JUNK}.")
    if not unfamiliar:  # A small defect is a near-copy of a good image, and must count.
        embeddings = detector.fitted_images.without_near_copies(
            embeddings, "test" if name == "id" else name
        )
    targets = detector.targets_of(
        embeddings, name, "Classes match by name. Pass new ones as --ood."
    )
    found, labelled = detector.verdicts(embeddings), targets >= 0
    probabilities = found.probabilities[labelled].numpy()
    return Measured(
        embeddings, found.scores.numpy(), probabilities, targets[labelled].numpy(), found, labelled
    )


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
    p_values = detector.p_values(data.verdicts.scores[:, scorer], data.verdicts.label, scorer)
    return None if detector.shortfall() else float(detector.flags(p_values).double().mean())


def answer_quality(detector: Detector, data: Measured) -> dict[str, Any]:
    """What the sets and the abstain rule deliver. What needs labels is None without them."""
    found, targets = data.verdicts, torch.from_numpy(data.targets)
    calibrated = len(detector.answers.targets) > 0
    right = found.label[data.labelled] == targets
    order = found.confidence[data.labelled].argsort(descending=True, stable=True)
    risks = (~right[order]).cumsum(0) / torch.arange(1, len(order) + 1)
    sizes = (
        torch.linspace(0, len(order), _CURVE_POINTS + 1)[1:].ceil().long().unique()
        if len(order)
        else []
    )
    flags = counts_by_class(found.is_ood[data.labelled], targets, detector.classes)
    return {
        "estimated_accuracy": detector.answers.estimated_accuracy(found.confidence.numpy()),
        "coverage": _mean(found.prediction_set[data.labelled, targets]) if calibrated else None,
        "set_size": _mean(found.prediction_set.sum(1)) if calibrated else None,
        "abstained": _mean(found.abstain),
        "accepted_error": _mean(~right[~found.abstain[data.labelled]]),
        "risk_coverage": [[int(size) / len(order), float(risks[size - 1])] for size in sizes],
        "flagged_by_class": {} if detector.shortfall() else flags,
    }


def _mean(values: torch.Tensor) -> float | None:
    return float(values.double().mean()) if len(values) else None
