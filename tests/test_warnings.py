"""The suite's own rule: a TauProbeWarning that a test does not expect fails it."""

import numpy as np
import pytest
from expected import some_strays, tolerating, too_few_to_calibrate
from samples import clusters

from tau_probe import Detector, TauProbeWarning


@pytest.fixture
def _few_images():
    np.savez("few.npz", features=clusters(4, seed=0).features.numpy())


def test_an_unexpected_warning_is_an_error():
    with tolerating(too_few_to_calibrate):
        Detector().fit(clusters(4, seed=0))
    with tolerating(some_strays), pytest.raises(TauProbeWarning, match="needs 19"):
        Detector().fit(clusters(4, seed=0))


@some_strays
@pytest.mark.usefixtures("_few_images")
def test_a_command_fails_on_a_warning_that_is_not_declared(cli):
    with pytest.raises(TauProbeWarning, match="needs 19"):
        cli("fit few.npz")


@pytest.mark.usefixtures("_few_images")
def test_a_declared_warning_must_be_printed(cli):
    cli("fit few.npz", warns="needs 19")
    with pytest.raises(AssertionError, match="No 'strays'"):
        cli("fit few.npz", warns=["needs 19", "strays"])


@too_few_to_calibrate
@pytest.mark.usefixtures("_few_images")
def test_a_mark_tolerates_a_commands_warning(cli):
    assert "needs 19" in cli("fit few.npz").err
