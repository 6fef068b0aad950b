"""A test set as a probe sees it, checked for the mistakes that would flatter the probe."""

from dataclasses import dataclass

import numpy as np
import torch

from tau_probe.core import metrics
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError, some

from .detector import PROBABILITIES
from .known_images import check_finite, distinct_rows
from .state import State, check_inputs


@dataclass
class Measured:
    embeddings: Embeddings
    scores: np.ndarray  # [N, scorers]
    probabilities: np.ndarray  # of the labelled rows
    targets: np.ndarray


def measure(state: State, embeddings: Embeddings, name: str) -> Measured:
    check_inputs(state, embeddings)
    check_finite(embeddings)
    distinct_rows(embeddings)
    state.memory.check_unseen(embeddings, "test" if name == "id" else name)
    if JUNK in embeddings.labels:
        embeddings = embeddings[[i for i, label in enumerate(embeddings.labels) if label != JUNK]]
    if not len(embeddings):
        raise TauProbeError(f"Every {name} image is labelled {JUNK}.")
    number = {label: index for index, label in enumerate(state.classes)}
    if number and (strangers := sorted({x for x in embeddings.labels if x and x not in number})):
        raise TauProbeError(
            f"The {name} data has classes that the probe does not know: {some(strangers)}. "
            "Classes match by name. Pass new ones as --ood."
        )
    found = state.head.in_parts(embeddings.outputs)
    targets = np.array([number.get(label or "", -1) for label in embeddings.labels])
    probabilities = found.get(PROBABILITIES, torch.empty(len(targets), 0)).numpy()
    return Measured(
        embeddings, found["scores"].numpy(), probabilities[targets >= 0], targets[targets >= 0]
    )


def classified(state: State | None, test: Embeddings) -> dict[str, float]:
    """Accuracy and calibration on labelled images. A class that is not yet known is a miss."""
    known = state.classes if state else []
    classes = [*known, *sorted(set(filter(None, test.labels)) - set(known))]
    probabilities = np.full((len(test), len(classes)), 0 if known else 1 / len(classes), float)
    if state and (classifier := state.head.classifier):
        probabilities[:, : len(known)] = classifier.probabilities(classifier(test.features)).numpy()
    number = {name: index for index, name in enumerate(classes)}
    return metrics.classification(probabilities, np.array([number[x or ""] for x in test.labels]))


def flagged_share(state: State, data: Measured, scorer: int = 0) -> float | None:
    limit = state.head.highest_flagged_rank(state.alpha)
    ranks = state.head.ranks(torch.from_numpy(data.scores[:, scorer]), scorer)
    return float((ranks <= limit).double().mean()) if limit else None
