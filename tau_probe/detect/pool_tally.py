"""Verdicts on a whole pool, from a count of its p-values, which take few distinct values."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import TIME, Place
from .calibration import Calibration
from .conformal.drift import watched_ranks

_FALSE_ALARM = 0.01  # the chance that a pool of known images is said to have drifted
_DEPENDENT_SECONDS = 60  # This much of a video counts as one image.
_LARGELY = 3  # times alpha; a threshold that is merely a little off flags fewer
_TOO_MANY = 2  # times alpha
_SKEWED = 0.65  # of the p-values above one half that would be there if they were uniform


class PoolTally:
    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._size = min([calibration.size, *calibration.source_sizes])
        self._counts: Counter[float] = Counter()
        self._units: Counter[int] = Counter()  # how many rows each image or stretch of video has

    def add(
        self, p_values: np.ndarray, paths: Sequence[str] = (), places: Sequence[Place] = ()
    ) -> None:
        """With `paths` and `places`, boxes and frames count as the dependent rows that they are."""
        is_scored = ~np.isnan(p_values)
        self._counts.update(p_values[is_scored].tolist())
        for path, place, counts in zip(paths, places, is_scored, strict=False):
            if counts and (unit := _unit(path, place)):
                self._units[hash(unit)] += 1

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
        # that many fewer. The pool's own frames or boxes may make it count as fewer still.
        units = round(self._calibration.effective_units)
        values, counts = self._sorted()
        counts = counts * min(units / self._size, self._independent_share())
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

    def _independent_share(self) -> float:
        """Kish's effective count of the pool, as a share of its rows."""
        total, sizes = self._counts.total(), self._units.values()
        squares = total - sum(sizes) + sum(size**2 for size in sizes)
        return total / squares if squares else 1.0

    def _sorted(self) -> np.ndarray:
        return np.array(sorted(self._counts.items())).reshape(-1, 2).T


def _unit(path: str, place: Place) -> object:
    """What a row shares with the rows that it depends on, or None."""
    ref = ImageRef.parse(path)
    if TIME in place:
        return ref.without_region(), place[TIME] // _DEPENDENT_SECONDS
    return None if ref.box is None else ref.without_box()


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
