"""The drift monitor with a window."""

import math

import numpy as np
import pytest
from scipy.stats import beta

from tau_probe import DriftMonitor


def by_definition(p_values, size, false_alarm, window):
    """Each bet is multiplied out alone, from the docstring's description."""
    ranks = [math.floor(level * (size + 1)) for level in (0.01, 0.05, 0.2, 0.5)]
    wealth = np.zeros(len(p_values))
    for rank in ranks:
        bound = beta.ppf(1 - false_alarm / 8, rank, size + 1 - rank)
        for share in (0.02, 0.1, 0.3, 0.8):
            is_hit = p_values * (size + 1) < rank + 0.5
            factors = np.where(is_hit, 1 - share + share / bound, 1 - share)
            for start in range(len(p_values)):
                wealth[start : start + window] += factors[start : start + window].cumprod()
    return wealth / (16 * 2 * window) >= 2 / false_alarm


@pytest.mark.parametrize("step", [1, 7, 150])
def test_the_alarm_rises_and_clears_however_it_is_fed(step):
    random = np.random.default_rng(0)
    is_drifted = (np.arange(560) // 80) % 3 == 1
    p_values = random.integers(1, np.where(is_drifted, 60, 301)) / 300
    expected = by_definition(p_values, 299, 0.01, 60)
    assert expected[[79, 159, 219, 399, 459]].tolist() == [False, True, False, True, False]
    monitor = DriftMonitor(299, 0.01, window=60)
    for start in range(0, len(p_values), step):
        assert monitor.update(p_values[start : start + step]) == expected[monitor.seen - 1]
        if monitor.alarm:
            assert monitor.alarm_at == np.flatnonzero(~expected[: monitor.seen])[-1] + 2
