"""Verdicts on a whole pool, from a count of its p-values, which take few distinct values."""

import math
from collections import Counter

import numpy as np

from .calibration import Calibration
from .conformal.drift import watched_ranks

_FALSE_ALARM = 0.01  # the chance that a pool of known images is said to have drifted
_LARGELY = 3  # times alpha; a threshold that is merely a little off flags fewer
_TOO_MANY = 2  # times alpha
_SKEWED = 0.65  # of the p-values above one half that would be there if they were uniform


class PoolTally:
    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._size = min([calibration.size, *calibration.source_sizes])
        self._counts: Counter[float] = Counter()

    def add(self, p_values: np.ndarray) -> None:
        self._counts.update(p_values[~np.isnan(p_values)].tolist())

    def flagged(self, alpha: float | None = None) -> int | None:
        values, counts = self._sorted()
        if alpha is None and not self._calibration.can_flag:
            return None
        return int(counts[self._calibration.flags(values, alpha)].sum())

    def benjamini_hochberg(self, rate: float) -> float:
        """The alpha that holds the false discovery rate; 0 if it flags nothing."""
        values, counts = self._sorted()
        allowed = rate * counts.cumsum() / max(counts.sum(), 1)
        return float(values[values <= allowed * (1 + 1e-12)].max(initial=0))

    def fewest_discoveries(self, rate: float) -> int:
        """No p-value is below 1 / (n + 1), so the procedure flags none or at least this many."""
        return math.ceil(self._counts.total() / (rate * (self._size + 1)) - 1e-9)

    def has_drifted(self) -> bool | None:
        """None where not even a pool of the strangest images could have shown it."""
        if not self._calibration.can_flag:
            return None
        # If the calibration images came in clips or groups, so does the pool, and both count as
        # that many fewer.
        units = round(self._calibration.effective_units)
        values, counts = self._sorted()
        counts = counts * units / self._size
        total, ranks = round(counts.sum()), watched_ranks(units)
        limit = _FALSE_ALARM / max(len(ranks), 1)
        if all(chance_of_as_many(total, total, rank, units) > limit for rank in ranks):
            return None
        for rank in ranks:
            above = round(counts[values <= (rank + 0.5) / (units + 1)].sum())
            if chance_of_as_many(above, total, rank, units) <= limit:
                return True
        return False

    def is_largely_unfamiliar(self) -> bool:
        """Whether so many are flagged that the pool must be a new source, or hold new classes."""
        flagged, total, drifted = self.flagged() or 0, self._counts.total(), self.has_drifted()
        if drifted is None:  # Few clips cannot prove it, but most of a pool is too many anyway.
            return flagged > max(total / 2, self._calibration.images_needed)
        return drifted and flagged > _LARGELY * self._calibration.alpha * total

    def has_shifted(self) -> bool:
        """Whether too many are flagged, and the others score high too, as a new camera's would.

        Junk and new classes add flagged images, but leave the others' p-values uniform.
        """
        (values, counts), flagged = self._sorted(), self.flagged() or 0
        if not self.has_drifted() or flagged <= _TOO_MANY * self._calibration.alpha * counts.sum():
            return False
        return bool(counts[values > 0.5].sum() < _SKEWED * (counts.sum() - flagged) / 2)

    def flagged_share(self) -> float:
        return (self.flagged() or 0) / max(self._counts.total(), 1)

    def _sorted(self) -> np.ndarray:
        return np.array(sorted(self._counts.items())).reshape(-1, 2).T


def chance_of_as_many(count: int, pool: int, rank: int, calibration: int) -> float:
    """That `count` or more known images of `pool` outscore the rank-th highest calibration one.

    Then fewer than `rank` of the count + rank - 1 highest of them all are calibration images, which
    is a hypergeometric tail.
    """
    # `scipy.stats.hypergeom` gives this too, but importing it would slow every `score` command.
    top = count + rank - 1
    from_calibration = range(max(0, top - pool), min(rank - 1, calibration) + 1)
    all_ways = _log_choose(pool + calibration, top)
    return sum(
        math.exp(_log_choose(calibration, k) + _log_choose(pool, top - k) - all_ways)
        for k in from_calibration
    )


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
