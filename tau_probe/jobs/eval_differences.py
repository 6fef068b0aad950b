"""Two probes on the same test images, with a 95% interval on each difference.

The comparison is paired, so it uses only the images that may test both probes. Images of one group
or clip count as one draw.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tau_probe.core import metrics
from tau_probe.core.embeddings import Embeddings
from tau_probe.detect.evaluation import Measured
from tau_probe.detect.leaks import groups_of
from .eval_sets import ScoredSets


class _Pair(NamedTuple):
    """The same images as each probe sees them, and the group of each."""

    a: Measured
    b: Measured
    groups: np.ndarray

    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        return self.a.scores[:, 0], self.b.scores[:, 0]

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        return self.a.verdicts.is_ood.numpy(), self.b.verdicts.is_ood.numpy()


def differences(a: ScoredSets, b: ScoredSets) -> list[dict[str, Any]]:
    """A row for each figure and set, with `difference` as b's figure less a's."""
    can_flag = a.detector.calibration.can_flag and b.detector.calibration.can_flag
    known = {name: _paired(data, b.known[name]) for name, data in a.known.items()}
    rows = []
    if a.detector.classes and b.detector.classes:
        rows += [row for name in known for row in _accuracy(name, a, b)]
    if can_flag:
        rows += [
            _rate("flagged", n, *pair.flags(), pair.groups) for n, pair in known.items() if pair
        ]
    for name in (name for name in a.unfamiliar if name in b.unfamiliar):
        inside, outside = known[a.baseline(name)], _paired(a.unfamiliar[name], b.unfamiliar[name])
        if inside and outside:
            rows.append(_auroc(name, inside, outside))
        if outside and can_flag:
            rows.append(_rate("detected", name, *outside.flags(), outside.groups))
    return rows


def _shared(a: Embeddings, b: Embeddings) -> tuple[list[int], list[int]]:
    """The row in each set of every image that is in both."""
    in_a, in_b = ({key: row for row, key in enumerate(each.identities())} for each in (a, b))
    both = [key for key in in_a if key in in_b]
    return [in_a[key] for key in both], [in_b[key] for key in both]


def _paired(a: Measured, b: Measured) -> _Pair | None:
    in_a, in_b = _shared(a.embeddings, b.embeddings)
    if not in_a:
        return None
    a, b = a[in_a], b[in_b]
    return _Pair(a, b, groups_of(a.embeddings).leaders.numpy())


def _answers(sets: ScoredSets, name: str) -> tuple[Embeddings, np.ndarray, np.ndarray]:
    """A set with its new classes put back: which are of known classes, and which are right."""
    parts = [sets.known[name]]
    parts += [sets.unfamiliar[new] for new, origin in sets.came_with.items() if origin == name]
    images = Embeddings.concatenate(part.embeddings.pooled() for part in parts)
    is_known = np.concatenate([part.labelled for part in parts])
    return images, is_known, np.concatenate([part.verdicts.label == part.truth for part in parts])


def _accuracy(name: str, a: ScoredSets, b: ScoredSets) -> Iterator[dict[str, Any]]:
    """Over the classes that either knows, so a probe is wrong on those that it lacks."""
    images, known_to_a, a_is_right = _answers(a, name)
    others, known_to_b, b_is_right = _answers(b, name)
    in_a, in_b = (np.array(rows, int) for rows in _shared(images, others))
    counted = known_to_a[in_a] | known_to_b[in_b]
    if counted.any():
        in_a, in_b = in_a[counted], in_b[counted]
        groups = groups_of(images[in_a]).leaders.numpy()
        yield _rate("accuracy", name, a_is_right[in_a], b_is_right[in_b], groups)


def _rate(
    figure: str, name: str, a: np.ndarray, b: np.ndarray, groups: np.ndarray
) -> dict[str, Any]:
    # One made-up win for each keeps a few disagreements from looking certain (Bonett and Price).
    gains = np.r_[b.astype(float) - a, 1, -1]
    variance, count = metrics.variance_of_mean(gains, np.r_[groups, -1, -2])
    return _row(figure, name, len(a), a.mean(), b.mean(), gains.mean(), variance, count - 2)


def _auroc(name: str, known: _Pair, other: _Pair) -> dict[str, Any]:
    """DeLong's variance: an image's part in the AUROC is the share of the others that it beats."""
    pairs = list(zip(known.scores(), other.scores(), strict=True))
    a, b = (metrics.share_beaten(inside, outside) for inside, outside in pairs)
    known_a, known_b = (metrics.share_beaten(outside, inside) for inside, outside in pairs)
    of_other, other_groups = metrics.variance_of_mean(b - a, other.groups)
    of_known, known_groups = metrics.variance_of_mean(known_b - known_a, known.groups)
    variance, count = of_other + of_known, min(other_groups, known_groups)
    return _row("auroc", name, len(a), a.mean(), b.mean(), (b - a).mean(), variance, count)


def _row(
    figure: str,
    name: str,
    images: int,
    a: float,
    b: float,
    centre: float,
    variance: float,
    groups: int,
) -> dict[str, Any]:
    from scipy.special import stdtrit

    # One group says nothing of how another would differ.
    reach = stdtrit(groups - 1, 0.975) * math.sqrt(variance) if groups > 1 else math.inf
    return {
        "figure": figure,
        "data": name,
        "images": images,
        "a": float(a),
        "b": float(b),
        "difference": float(b - a),
        "low": float(max(centre - reach, -1)),
        "high": float(min(centre + reach, 1)),
    }
