"""Verdicts on a whole pool, from a count of its p-values. They take only n + 1 values."""

import math

import numpy as np

from .drift import DriftMonitor


class PValueCounts:
    def __init__(self, calibration_images: int) -> None:
        self._slots = calibration_images + 1
        self._values = np.arange(1, self._slots + 1) / self._slots
        self._counts = np.zeros(self._slots, np.int64)

    def add(self, p_values: np.ndarray) -> None:
        ranks = np.rint(p_values[~np.isnan(p_values)] * self._slots).astype(np.int64)
        self._counts += np.bincount(ranks - 1, minlength=self._slots)

    def at_most(self, cutoff: float) -> int:
        return int(self._counts[self._values <= cutoff].sum())

    def benjamini_hochberg(self, rate: float) -> float:
        """The largest p-value to flag, or 0 for none."""
        allowed = rate * self._counts.cumsum() / max(self._counts.sum(), 1)
        passing = (self._values <= allowed * (1 + 1e-12)) & (self._counts > 0)
        return float(self._values[passing].max(initial=0))

    def fewest_discoveries(self, rate: float) -> int:
        """No p-value is below 1 / (n + 1), so the procedure flags none or at least this many."""
        return math.ceil(self._counts.sum() / (rate * self._slots) - 1e-9)

    def has_drifted(self) -> bool | None:
        if self._slots < 2:
            return None
        return DriftMonitor(self._slots - 1)._rejects(self._values, self._counts)
