"""Training where torch.compile cannot work."""

from functools import partial

import pytest
import torch
from expected import near_duplicates, poor_head, too_few_to_calibrate
from samples import TINY

from tau_probe import TauProbeWarning, train


@near_duplicates
@poor_head
@too_few_to_calibrate
def test_training_with_no_c_compiler_runs_uncompiled(data, monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    options = TINY | {"epochs": 1, "objective": "cross-entropy", "device": "cpu"}
    with pytest.warns(TauProbeWarning, match="Failed to find C compiler.*runs uncompiled"):
        found = train(data.train, "compiled", compile=True, **options)
    expected = train(data.train, "plain", compile=False, **options)
    assert found.encoder.spec.weights == expected.encoder.spec.weights
