"""A test set as a probe sees it, checked for the mistakes that would flatter the probe."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tau_probe.core import metrics
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require
from .calibration import Calibration
from .conformal.p_values import counts_by_class
from .detector import Detector
from .diagnostics import warn_of
from .leaks import without_copies, without_leaks
from .model import Model
from .pool_tally import PoolTally
from .row_checks import check_finite, distinct_rows
from .scores import Verdicts

_CURVE_POINTS = 20  # of the risk-coverage curve: one for each 5% of the images


@dataclass
class Measured:
    """A test set, with what the probe says of each image."""

    embeddings: Embeddings
    verdicts: Verdicts
    truth: torch.Tensor  # each row's index into the probe's classes, or -1

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, rows: Sequence[int]) -> "Measured":
        index = torch.tensor(rows, dtype=torch.long)
        verdicts = Verdicts(*(column[index] for column in self.verdicts))
        return Measured(self.embeddings.pooled()[index], verdicts, self.truth[index])

    @property
    def scores(self) -> np.ndarray:
        """[N, scorers]"""
        return self.verdicts.scores.numpy()

    @property
    def labelled(self) -> torch.Tensor:
        return self.truth >= 0

    @property
    def targets(self) -> np.ndarray:
        """Of the labelled rows, like `probabilities`."""
        return self.truth[self.labelled].numpy()

    @property
    def probabilities(self) -> np.ndarray:
        return self.verdicts.probabilities[self.labelled].numpy()


def usable_test_images(detector: Detector, images: Embeddings, name: str) -> Embeddings:
    """Without the junk, and with labels spelled as the probe's classes are."""
    images = images.matched_to(detector.classes)
    check_finite(images)
    distinct_rows(images.rows)
    images = images[[row for row, label in enumerate(images.labels) if label != JUNK]]
    require(len(images), f"Every {name} image is labelled {JUNK}.")
    return images


def in_new_class(detector: Detector, images: Embeddings) -> np.ndarray:
    """A mask of the images whose class the probe lacks.

    A name that differs only in case is a slip, and so is a set that shares no class with the probe.
    Neither counts as new, so `score_test_set` refuses them.
    """
    classes = {name.lower() for name in detector.classes}
    names = [(label or "").lower() for label in images.labels]
    shares_a_class = not classes.isdisjoint(names)
    return np.array([shares_a_class and name != "" and name not in classes for name in names])


def score_test_set(
    detector: Detector, images: Embeddings, name: str, *, unfamiliar: bool = False
) -> Measured:
    role, fitted = "test" if name == "id" else name, detector.model.fitted_images
    # A small defect is a near-duplicate of a good image, and must count.
    images, diagnostics = (without_copies if unfamiliar else without_leaks)(fitted, images, role)
    warn_of(diagnostics)
    truth = torch.full((len(images),), -1)
    if not unfamiliar:
        advice = f"Classes match by name. Pass a set of new ones alone as {argument('ood')}."
        truth = detector.model.targets_of(images, name, advice)
    return Measured(images, detector.verdicts(images), truth)


def classification_metrics(model: Model | None, test: Embeddings) -> dict[str, float]:
    """Accuracy and calibration on labelled images. A class that is not yet known is a miss."""
    known = model.classes if model else []
    classes = [*known, *sorted(set(filter(None, test.labels)) - set(known))]
    if model and known:
        probabilities = np.zeros((len(test), len(classes)))
        probabilities[:, : len(known)] = model.predict(test).probabilities.numpy()
    else:
        probabilities = np.full((len(test), len(classes)), 1 / len(classes))
    number = {name: index for index, name in enumerate(classes)}
    return metrics.classification(probabilities, np.array([number[x or ""] for x in test.labels]))


def flagged_share(detector: Detector, data: Measured, scorer: int = 0) -> float | None:
    calibration = detector.calibration
    p_values = calibration.p_values(data.verdicts.scores[:, scorer], data.verdicts.label, scorer)
    return _mean(calibration.flags(p_values)) if calibration.can_flag else None


def decision_metrics(detector: Detector, data: Measured) -> dict[str, Any]:
    """What the sets and the abstain rule deliver. What needs labels is None without them."""
    found, targets = data.verdicts, torch.from_numpy(data.targets)
    conformal = detector.calibration.classifier
    right = found.label[data.labelled] == targets
    flags = counts_by_class(found.is_ood[data.labelled], targets, detector.classes)
    estimate, low, high = _estimated_accuracy(detector.calibration, found) or (None, None, None)
    return {
        "estimated_accuracy": estimate,
        "estimated_accuracy_low": low,
        "estimated_accuracy_high": high,
        "coverage": _mean(found.prediction_set[data.labelled, targets]) if conformal.size else None,
        "set_size": _mean(found.prediction_set.sum(1)) if conformal.size else None,
        "abstained": _mean(found.abstain),
        "accepted_error": _mean(~right[~found.abstain[data.labelled]]),
        "risk_coverage": _risk_coverage(found.confidence[data.labelled], right),
        "flagged_by_class": flags if detector.calibration.can_flag else {},
    }


def class_metrics(classes: list[str], data: Measured) -> dict[str, Any]:
    """Each tested class's accuracy and precision, and the confusion matrix's non-zero cells."""
    truth, predicted = data.targets.tolist(), data.verdicts.label[data.labelled].tolist()
    cells = Counter(zip(truth, predicted, strict=True))
    sizes, chosen = Counter(truth), Counter(predicted)
    by_class = {
        classes[index]: {
            "images": size,
            "accuracy": cells[index, index] / size,
            "precision": cells[index, index] / chosen[index] if chosen[index] else None,
        }
        for index, size in sorted(sizes.items())
    }
    confusion = [
        {"label": classes[label], "predicted": classes[guess], "images": count}
        for (label, guess), count in sorted(cells.items())
    ]
    return {"by_class": by_class, "confusion": confusion}


def _estimated_accuracy(calibration: Calibration, found: Verdicts) -> tuple[float, ...] | None:
    """With its 95% interval. There is none for images unlike those that calibrated it."""
    conformal, tally = calibration.classifier, PoolTally(calibration)
    tally.add(found.p_value.numpy())
    if not conformal.size or calibration.source_sizes or tally.has_drifted():
        return None
    estimate = conformal.estimated_accuracy(found.confidence.numpy())
    # On each of the two sets, both the errors and the low confidences come by chance.
    independent = calibration.effective_units / max(calibration.size, 1)
    count = independent / (2 / conformal.size + 2 / len(found.confidence))
    low, high = metrics.clopper_pearson(estimate * count, (1 - estimate) * count)
    # These images' own accuracy moves in whole errors.
    step = 1 / len(found.confidence)
    return estimate, max(low - step, 0), min(high + step, 1)


def _risk_coverage(confidence: torch.Tensor, right: torch.Tensor) -> list[list[float]]:
    """Pairs of a share of the most confident images, and the error rate among them."""
    count = len(right)
    if not count:
        return []
    errors = ~right[confidence.argsort(descending=True, stable=True)]
    risks = errors.cumsum(0) / torch.arange(1, count + 1)
    sizes = torch.linspace(0, count, _CURVE_POINTS + 1)[1:].ceil().long().unique()
    return [[size / count, float(risks[size - 1])] for size in sizes.tolist()]


def _mean(values: torch.Tensor) -> float | None:
    return float(values.double().mean()) if len(values) else None
