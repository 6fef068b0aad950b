"""The audit's outliers: `detect.outliers`, with the default Detector as its judge."""

import warnings

import torch
from torch import Tensor

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeWarning
from tau_probe.detect.detector import Detector
from tau_probe.detect.outliers import outlier_severity

MIN_IMAGES = 40  # With fewer, each half is too small to fit a detector and take quantiles on.
_ROWS_AT_ONCE = 4096  # a bound on memory


def stray_severity(
    features: Tensor, rows: Tensor, targets: Tensor | None, generator: torch.Generator
) -> Tensor:
    """For each of `rows`, a value from 0 to 1 that is 0.5 or more for a stray."""

    def fit_and_score(fitted: Tensor, labels: Tensor | None, scored: Tensor) -> Tensor:
        with warnings.catch_warnings():  # They are about thresholds, which nothing here uses.
            warnings.simplefilter("ignore", TauProbeWarning)
            detector = Detector().fit(features[fitted], labels)
        parts = (Embeddings(features[part]) for part in scored.split(_ROWS_AT_ONCE))
        return torch.cat([detector.verdicts(part).score for part in parts])

    return outlier_severity(features, rows, targets, fit_and_score, generator)
