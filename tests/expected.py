"""Marks for warnings that are incidental to a test. Any other TauProbeWarning fails it.

These come from tiny made-up data, and some depend on the CPU's rounding. Where a warning is the
point of a test, assert it with `pytest.warns` or `cli(..., warns=...)` instead.
"""

import warnings
from contextlib import contextmanager

import pytest

from tau_probe import TauProbeWarning


def tolerate(start):
    """A mark that ignores one message. `start` is a pattern for its first words, with no colon."""
    return pytest.mark.filterwarnings(f"ignore:{start}:tau_probe.TauProbeWarning")


@contextmanager
def tolerating(*marks):
    """The same for one block, as in a shared fixture, which any of its tests may set up."""
    with warnings.catch_warnings():
        for mark in marks:
            _, start, _ = mark.args[0].split(":")
            warnings.filterwarnings("ignore", start, TauProbeWarning)
        yield


own_weights = tolerate("These weights are your own")
too_few_to_calibrate = tolerate(r"This probe has .* needs \d+ calibration images")
class_of_one = tolerate("A class with one image, scene or group")
some_strays = tolerate(r"\d+ (images look like strays|image looks like a stray)")
uneven_flags = tolerate("The threshold flags some classes far more often")
near_duplicates = tolerate(
    r"(Most of these \d+|\d+ of the calibration) images are near-duplicates of"
)
unreliable_tau = tolerate("tau(-linear)? is unreliable on this data")
poor_head = tolerate("The model gets few images right")
