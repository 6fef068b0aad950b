from dataclasses import replace

import pytest

from tau_probe import Probe, TauProbeError


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({}, {"mode": "shortest"}, "`resize='crop'`, not `resize='squash'`"),
        ({}, {"mode": "longest"}, "`resize='pad'`, not `resize='squash'`"),
        ({"window": (0, 4095)}, {"window": (0, 4000)}, "0 to 4000, not 0 to 4095"),
        ({"window": (0, 4095)}, {}, "none, not 0 to 4095"),
        ({}, {"window": (0, 4095)}, "0 to 4095, not none"),
    ],
)
def test_features_of_another_window_or_resize_are_refused(
    ours, theirs, message, probe_folder, probe, data
):
    spec, stored = probe.encoder.spec, probe.embed(data.test / "red")
    mine, other = (
        replace(spec, preprocessing=replace(spec.preprocessing, **changes))
        for changes in (ours, theirs)
    )
    loaded = Probe.load(probe_folder)
    loaded.encoder.spec = mine
    assert len(loaded.score(replace(stored, backbone=mine.to_json()))) == 10
    for use in (loaded.score, loaded.score_features, loaded.update, loaded.calibrate):
        with pytest.raises(TauProbeError, match=message):
            use(replace(stored, backbone=other.to_json()))
