"""Verdicts on a whole pool, from a count of its p-values, which take few distinct values."""

import math
from collections import Counter

import numpy as np

from .detector import Detector
from .drift import DriftMonitor


class PoolTally:
    def __init__(self, detector: Detector) -> None:
        self._detector, self._size = detector, detector.calibration_size
        self._counts: Counter[float] = Counter()

    def add(self, p_values: np.ndarray) -> None:
        self._counts.update(p_values[~np.isnan(p_values)].tolist())

    def flagged(self, alpha: float | None = None) -> int | None:
        values, counts = self._sorted()
        if alpha is None and self._detector.shortfall():
            return None
        return int(counts[self._detector.flags(values, alpha)].sum())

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
        if self._detector.shortfall():
            return None
        monitor, total = DriftMonitor(self._size), np.array([self._counts.total()])
        return monitor.rejects(*self._sorted()) if monitor.rejects(np.zeros(1), total) else None

    def _sorted(self) -> np.ndarray:
        return np.array(sorted(self._counts.items())).reshape(-1, 2).T
