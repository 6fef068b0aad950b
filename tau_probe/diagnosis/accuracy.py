"""The probe's likely accuracy on a pool that has no labels."""

import numpy as np

from tau_probe.core.metrics import clopper_pearson
from tau_probe.detect.calibration import Calibration

_MIN_IMAGES = 5
_SHIFT_MARGIN = 0.04  # No theory covers a shift, so the interval is widened by at least this.


def likely_accuracy(
    calibration: Calibration,
    confidence: np.ndarray,
    chance: np.ndarray,
    is_shifted: np.ndarray,
    independent: float,
) -> tuple[float, float, float] | None:
    """The mean `chance` that the probe's label is right, and its interval.

    For an image that has not shifted, that is the probe's `confidence`. `independent` is the share
    of the images that count as independent units.
    """
    labelled = calibration.classifier.size * calibration.units / max(calibration.size, 1)
    if len(chance) < _MIN_IMAGES or not labelled:
        return None
    estimate = float(chance.mean())
    # It allows for the errors of chance in the pool and in the calibration images.
    count = 1 / (1 / (independent * len(chance)) + 1 / labelled)
    right, wrong = max(estimate * count, 1e-6), max((1 - estimate) * count, 1e-6)
    low, high = clopper_pearson(right, wrong)
    # The more that undoing the shift changes the figure, the less it can be trusted.
    margin = _SHIFT_MARGIN * is_shifted.mean() + abs(confidence.mean() - estimate) / 2
    return estimate, max(float(low - margin), 0.0), min(float(high + margin), 1.0)
