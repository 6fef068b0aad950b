"""Noticing that a stream of images has left the known distribution."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tau_probe.core.errors import TauProbeError, require

_LEVELS = (0.01, 0.05, 0.2, 0.5)  # p-value cut-offs: a few strange images, or many mildly so
_SHARES = (0.02, 0.1, 0.3, 0.8)  # guesses at the drifted share of the stream
_VALUES_AT_ONCE = 4096  # bounds memory


def watched_ranks(calibration_images: int) -> list[int]:
    """The calibration scores, counted from the highest, that drift is measured at."""
    return sorted({math.floor(level * (calibration_images + 1)) for level in _LEVELS} - {0})


class DriftMonitor:
    """Feed it a probe's p-values in arrival order, and read `alarm`.

    While images arrive independently from the calibration distribution, the chance that it ever
    raises the alarm, however long it runs, is at most `false_alarm`.

    One calibration set serves the whole stream, so its luck does not average out. Half of
    `false_alarm` therefore buys an upper bound on the true rate of small p-values. The other half
    goes to a bet that the rate is above that bound from some point on, which Ville's inequality
    keeps from growing past its inverse by chance.

    With a `window`, a bet is dropped once it is that many images old, so the alarm clears within
    one window of ordinary images. `false_alarm` is then the chance of an alarm during any one
    stretch of `window` images.

    Args:
        calibration_images: How many the probe has. `probe.monitor()` fills this in.
        false_alarm: The chance of ever raising a false alarm.
        window: How many of the latest images to judge. By default it is all of them.

    Attributes:
        alarm_at: How many images had been `seen` when the alarm was raised, or None.

    Examples:
        >>> monitor = probe.monitor(false_alarm=0.01)
        >>> monitor.update(probe.score("test/").p_value)
        False
        >>> monitor.update(probe.score("novel/").p_value)
        True
    """

    def __init__(
        self, calibration_images: int, false_alarm: float = 0.01, window: int | None = None
    ) -> None:
        from scipy.special import betaincinv

        require(0 < false_alarm < 1, f"false_alarm must be between 0 and 1, not {false_alarm}.")
        require(window is None or window > 0, f"window must be at least 1, not {window}.")
        slots, ranks = calibration_images + 1, np.array(watched_ranks(calibration_images))
        require(len(ranks), "A drift monitor needs a probe with calibration images.")
        # The true share of scores above the k-th highest of n follows Beta(k, n + 1 - k).
        bounds = betaincinv(ranks, slots - ranks, 1 - false_alarm / 2 / len(ranks))[:, None]
        drifted = bounds + (1 - bounds) * np.array(_SHARES)
        self._cutoffs = ((ranks + 0.5) / slots)[:, None]
        self._log_hit = np.log(drifted / bounds)
        self._log_miss = np.log1p(-np.array(_SHARES))
        self._log_limit = math.log(2 / false_alarm * drifted.size)
        self.false_alarm, self.window = false_alarm, window
        self.reset()

    def reset(self) -> None:
        """Start afresh after an alarm. Each start has its own false-alarm risk."""
        # What each open bet is worth, oldest first. With no window, only their sum matters.
        self._log_wealth = np.full((self.window or 1, *self._log_hit.shape), -np.inf)
        self.seen = 0
        self.alarm_at: int | None = None

    @property
    def alarm(self) -> bool:
        return self.alarm_at is not None

    def update(self, p_values: float | Iterable[float]) -> bool:
        """Take one p-value or many, skipping the NaN of an unreadable image. Returns `alarm`."""
        values = np.atleast_1d(np.asarray(p_values, np.float64))
        values = values[~np.isnan(values)]
        if not ((values > 0) & (values <= 1)).all():
            raise TauProbeError("The drift monitor takes p-values, which lie in (0, 1].")
        for start in range(0, len(values), _VALUES_AT_ONCE):
            self._bet(values[start : start + _VALUES_AT_ONCE])
        return self.alarm

    def _bet(self, values: np.ndarray) -> None:
        """Each image opens a bet that the drift starts with it, and settles all the open ones."""
        steps = np.where(values[:, None, None] <= self._cutoffs, self._log_hit, self._log_miss)
        growth = steps.cumsum(0)
        # Each bet is valued as of the first of these images, so that one `growth` serves all.
        entering = np.log(self._stakes(len(values)))[:, None, None] - (growth - steps)
        bets = np.concatenate([self._log_wealth, entering])
        if self.window is None:
            bets = np.logaddexp.accumulate(bets)
            totals = bets[1:]
        else:
            totals = np.logaddexp.reduce(sliding_window_view(bets[1:], self.window, axis=0), -1)
        wealth = (totals + growth).reshape(len(values), -1)
        self._set_alarm(np.logaddexp.reduce(wealth, axis=1) >= self._log_limit)
        self._log_wealth = bets[len(values) :] + growth[-1]
        self.seen += len(values)

    def _stakes(self, count: int) -> np.ndarray:
        """They sum to 1 over all time, or over the bets that are open during one window."""
        if self.window is not None:
            return np.full(count, 1 / (2 * self.window))
        times = self.seen + 1.0 + np.arange(count)
        return math.log(2) * np.log1p(1 / (times + 1)) / (np.log(times + 1) * np.log(times + 2))

    def _set_alarm(self, crossed: np.ndarray) -> None:
        if self.window is not None and not crossed.all():
            self.alarm_at = None
            crossed[: np.flatnonzero(~crossed)[-1]] = False  # Those alarms have cleared.
        if self.alarm_at is None and crossed.any():
            self.alarm_at = self.seen + 1 + int(crossed.argmax())
