"""The public Detector, and scorers of the user's own."""

import re
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import class_of_one, own_weights, some_strays, too_few_to_calibrate
from samples import clusters, files
from sklearn.utils.estimator_checks import check_estimator

from tau_probe import (
    Detector,
    DetectorEstimator,
    Probe,
    TauProbeError,
    TauProbeWarning,
    export,
    scorers,
)
from tau_probe.detect.diagnostics import TooFewCalibrationImages, UnansweredPicksLeftOut
from tau_probe.detect.model_fit import fit_model
from tau_probe.detect.scorers import SCORERS
from tau_probe.detect.settings import DetectorOptions, FitSettings


@pytest.fixture(autouse=True)
def _own_registry():
    before = dict(SCORERS)
    yield
    SCORERS.clear()
    SCORERS.update(before)


class Offset(scorers.Scorer):
    def __init__(self, power=2.0):
        super().__init__()
        self.power = power
        self.register_buffer("mean", torch.empty(0))

    def fit(self, known):
        self.mean = known.features.mean(0)

    def forward(self, batch):
        return (batch.features - self.mean).abs().pow(self.power).sum(1)


@own_weights
def test_the_manuals_own_scorer_fits_saves_loads_and_exports(data, backbone, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/scorers.md").read_text()
    code = re.search(r"```python\n(import torch.*?)```", manual, re.DOTALL)[1]
    monkeypatch.setattr("tau_probe.backbones.loader.DEFAULT_BACKBONE", backbone)
    Path("train").symlink_to(data.train)
    known = clusters(20, seed=0)
    scope = {"features": known.features.numpy(), "labels": known.labels}
    exec(code, scope)
    expected = np.abs(scope["features"] - scope["features"].mean(0)).sum(1)
    assert scope["detector"].score(known).score == pytest.approx(expected, rel=1e-4)
    loaded = Probe.load("probe")
    assert loaded.scorers == ["distance-to-mean", "fre"]
    assert np.array_equal(loaded.score(data.test).score, scope["probe"].score(data.test).score)
    assert export(loaded, "p.onnx", check=files(data.test)[::10])["largest_difference"] < 0.1


def test_an_unregistered_scorer_loads_only_when_it_is_passed():
    known = clusters(10, seed=0)
    (probe := Probe.fit_features(known, scorer=Offset(power=1))).save("probe")
    assert __name__ in sys.modules  # Even a class that is already imported is not looked up.
    with pytest.raises(TauProbeError, match="'Offset' is unknown"):
        Probe.load("probe")
    loaded = Probe.load("probe", scorers=[Offset])
    assert np.array_equal(loaded.score_features(known).score, probe.score_features(known).score)


def test_a_scorer_that_would_load_as_another_is_not_saved():
    class Forgetful(Offset):
        scale = 1.0

        def fit(self, known):
            super().fit(known)
            self.scale = 5.0

        def forward(self, batch):
            return self.scale * super().forward(batch)

    with pytest.raises(TauProbeError, match="must be in buffers"):
        Probe.fit_features(clusters(10, seed=0), scorer=Forgetful()).save("probe")
    assert not Path("probe").exists()


def test_settings_by_name_are_the_constructors():
    known, shared = clusters(10, seed=0), scorers.KNN(k=2, centred=True)
    named = Detector("knn:k=2,centred=true,fre,knn").fit(known).score(clusters(3, 1)).scores
    assert list(named) == ["knn", "fre", "knn-2"]
    first = Detector(shared).fit(known)
    Detector(shared).fit(clusters(10, seed=5, classes=(6, 7)))
    assert np.array_equal(first.score(clusters(3, 1)).score, named["knn"])
    assert not np.allclose(named["knn"], named["knn-2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [("knn:n=3", "no setting 'n'"), ("knn:k=many", "valid integer"), ("knn:k=0", "at least 1")],
)
def test_a_wrong_setting_is_named(text, message):
    with pytest.raises(TauProbeError, match=message):
        Detector(text)


def test_calling_it_gives_tensors_on_its_device():
    known = clusters(15, seed=0)
    known.labels[:3] = ["_junk"] * 3
    names = ["auto", "knn", "fre", "featuresim", "mahalanobis", "whitened-cosine", "energy"]
    detector = Detector(names, per_class=True).fit(known)
    assert np.array_equal(detector(known.features).p_value, detector.score(known).p_value)
    found = detector.to("meta")(known.features.to("meta"))
    assert {value.device.type for value in found if value is not None} == {"meta"}


def test_missing_labels_from_pandas_are_no_class():
    import pandas

    known = clusters(10, seed=0)
    labels = pandas.array([*known.labels[:-1], None], dtype="string")
    assert Detector().fit(known.features, labels).classes == ["c0", "c1", "c2"]


def test_scores_as_a_table_and_in_a_notebook(probe, data):
    Path("<b>.png").write_bytes(files(data.novel)[0].read_bytes())
    result = probe.score([files(data.test)[0], "<b>.png", b"broken"])
    table = result.to_pandas()
    assert table.abstain.tolist()[1:] == [True, True]
    assert table.score.tolist()[:2] == result.score[:2].tolist()
    page = result._repr_html_()
    assert page.count("data:image/jpeg") == 2
    assert "<b>" not in page
    assert page.index("&lt;b&gt;.png") < page.index("b000.png")


@too_few_to_calibrate
@some_strays
@class_of_one
def test_the_estimator_passes_scikit_learns_checks():
    check_estimator(DetectorEstimator())
    known, new = clusters(30, seed=0), clusters(20, seed=1, classes=(0, 5))
    flagged = Detector().fit(known).score(new).is_ood
    predicted = DetectorEstimator().fit(known.features, known.labels).predict(new.features)
    assert (predicted == -1).tolist() == flagged.tolist()


def test_a_model_alone_returns_its_diagnostics_and_scores_as_the_detector_does():
    known = clusters(4, seed=0)
    known.labels[0], known.picked[0] = None, "auto"
    fit = fit_model(known)  # A warning here would fail the test.
    assert fit.diagnostics == [UnansweredPicksLeftOut(images=1)]
    with pytest.warns(TauProbeWarning, match="no label|needs 19"):
        detector = Detector().fit(known)
    assert detector.diagnostics() == [TooFewCalibrationImages(images=11, needed=19, alpha=0.05)]
    new, found = clusters(5, seed=1), fit.model.predict(clusters(5, seed=1))
    assert np.array_equal(found.scores[:, 0], detector.score(new).score)
    assert np.array_equal(found.confidence, detector.score(new).confidence)
    assert {row["is_ood"] for row in detector.score(new).records()} == {None}


def test_every_option_is_a_setting_that_a_saved_probe_keeps():
    assert list(DetectorOptions.__annotations__) == [each.name for each in fields(FitSettings)]
    options = {"per_class": True, "keep_strays": True, "seed": 7}
    Probe.fit_features(clusters(20, seed=0), **options).save("probe")
    assert Probe.load("probe").detector.settings == FitSettings(**options)
    with pytest.raises(TypeError, match="per_klass"):
        Detector(per_klass=True)


def test_images_that_the_backbone_trained_on_never_calibrate_after_an_update():
    with pytest.warns(TauProbeWarning, match="no threshold"):
        Probe(None, Detector().fit(clusters(20, seed=0), trained_on=True)).save("probe")
    with pytest.warns(TauProbeWarning, match="no threshold"):
        assert Probe.load("probe").update(clusters(5, seed=1)).detector.calibrated == "none"
