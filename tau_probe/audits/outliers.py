"""The audit's outliers: `detect.outliers`, with the default model as its judge."""

import torch
from torch import Tensor

from tau_probe.core.embeddings import Embeddings, as_embeddings
from tau_probe.detect.model_fit import fit_model
from tau_probe.detect.outliers import outlier_severity

MIN_IMAGES = 40  # With fewer, each half is too small to fit a model and take quantiles on.
_ROWS_AT_ONCE = 4096  # a bound on memory


def stray_severity(
    features: Tensor, rows: Tensor, targets: Tensor | None, generator: torch.Generator
) -> Tensor:
    """For each of `rows`, a value from 0 to 1 that is 0.5 or more for a stray."""

    def fit_and_score(fitted: Tensor, labels: Tensor | None, scored: Tensor) -> Tensor:
        model = fit_model(as_embeddings(features[fitted], labels)).model
        parts = (Embeddings(features[part]) for part in scored.split(_ROWS_AT_ONCE))
        return torch.cat([model.predict(part).scores[:, 0] for part in parts])

    return outlier_severity(features, rows, targets, fit_and_score, generator)
