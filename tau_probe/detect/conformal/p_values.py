"""Conformal p-values, from the scores of known images that were not fitted on."""

import torch
from torch import Tensor


def p_values(calibration: Tensor, scores: Tensor) -> Tensor:
    """(1 + the number of calibration scores at least as high) / (n + 1); NaN if n is 0."""
    if not len(calibration):
        return torch.full_like(scores, torch.nan, dtype=_exact(scores))
    higher = (calibration >= scores[:, None]).long().sum(1)
    return (1 + higher).to(_exact(scores)) / (len(calibration) + 1)


def p_values_by_class(
    calibration: Tensor, classes: Tensor, scores: Tensor, predicted: Tensor, fewest: int
) -> Tensor:
    """Each against the calibration images of its predicted class.

    A class with under `fewest` could flag nothing. Above all of its own scores, an image there
    takes the p-value among every class, so it is flagged only when both agree.
    """
    own = classes == predicted[:, None]
    higher = (own & (calibration >= scores[:, None])).long().sum(1)
    size = own.long().sum(1)
    within = (1 + higher).to(_exact(scores)) / (size + 1).to(_exact(scores))
    return torch.where((size < fewest) & (higher == 0), p_values(calibration, scores), within)


def p_values_within(source: Tensor, scores: Tensor, fewest: int) -> Tensor:
    """Among one source's scores. With under `fewest`, it has no say on an image above them all."""
    found = p_values(source, scores)
    return found if len(source) >= fewest else found.masked_fill(scores > source.max(), 0)


def _exact(scores: Tensor) -> torch.dtype:
    return torch.float32 if scores.device.type == "mps" else torch.float64


def counts_by_class(flags: Tensor, targets: Tensor, classes: list[str]) -> dict[str, list[int]]:
    """How many are flagged, and of how many, for each class that has images."""
    hits = targets[flags].bincount(minlength=len(classes)).tolist()
    totals = targets.bincount(minlength=len(classes)).tolist()
    return {name: [hit, n] for name, hit, n in zip(classes, hits, totals, strict=True) if n}
