"""No patient is on both sides of an encoder's training and its calibration."""

from pathlib import Path

import pytest
from expected import near_duplicates, too_few_to_calibrate
from samples import TINY, files, write_rows

from tau_probe import Probe, run_scal, train


@pytest.fixture
def patients(data):
    """A table of 30 patients with three images each, and each image's patient."""
    paths = files(data.pool)
    patient = {str(path): f"patient {row // 3}" for row, path in enumerate(paths)}
    records = [{"path": p, "label": Path(p).parent.name, "group": g} for p, g in patient.items()]
    write_rows("pool.csv", records)
    return patient


def sides(folder, patients):
    kept = Probe.load(folder).detector.model.fitted_images
    return [
        {patients[str(Path(path).resolve())] for path in images.paths}
        for images in (kept.sample, kept.calibration)
    ]


def test_train_withholds_whole_groups(patients):
    train("pool.csv", "probe", withhold=0.3, **TINY)
    trained, withheld = sides("probe", patients)
    assert (len(trained), len(withheld), trained & withheld) == (21, 9, set())


@near_duplicates
@too_few_to_calibrate
def test_scal_withholds_whole_groups_in_every_round(patients):
    run_scal("pool.csv", oracle=True, rounds=3, budget=20, withhold=0.3, **TINY)
    trained, withheld = sides("run/probe", patients)
    assert len(withheld) >= 3
    assert not trained & withheld
