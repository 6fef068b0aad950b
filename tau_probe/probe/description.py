"""`Probe.info`: a probe in plain values."""

from dataclasses import asdict
from typing import Any

from tau_probe.detect.detector import Detector
from tau_probe.encode.encoder import Encoder
from . import storage


def describe(encoder: Encoder | None, detector: Detector) -> dict[str, Any]:
    model, calibration = detector.model, detector.calibration
    choices = {name: scorer.summary() for name, scorer in model.scorers.items()}
    interval = calibration.rate_interval()
    return {
        "format_version": storage.VERSION,
        **_backbone(encoder),
        "inputs": dict(model.widths),
        "scorers": list(model.scorers),
        "classes": list(model.classes),
        "classifier": None if model.classifier is None else detector.settings.classifier,
        "alpha": calibration.alpha,
        "coverage": calibration.coverage,
        "max_error": calibration.max_error,
        "per_class": calibration.per_class,
        "threshold": calibration.threshold(),
        "calibration": calibration.kind,
        "calibration_images": calibration.size,
        "calibration_units": calibration.units,
        "calibration_sources": list(calibration.source_sizes),
        "false_alarm_interval": list(interval) if interval else None,
        "flagged_by_class": dict(calibration.flagged_by_class),
        "chose": {name: text for name, text in choices.items() if text},
        "seed": detector.settings.seed,
        **{name: value for name, value in asdict(model.summary).items() if value is not None},
    }


def _backbone(encoder: Encoder | None) -> dict[str, Any]:
    if encoder is None:
        unknown = dict.fromkeys(("backbone", "weights", "image_size", "resize", "window", "bands"))
        return unknown | {"bundled": False, "int8": False}
    spec, preprocessing = encoder.spec, encoder.spec.preprocessing
    return {
        "backbone": spec.title,
        "weights": spec.weights,
        "image_size": list(preprocessing.size),
        "resize": "own aspect ratio" if preprocessing.mode == "area" else preprocessing.framing,
        "window": list(preprocessing.window) if preprocessing.window else None,
        "bands": list(preprocessing.bands) if preprocessing.bands else None,
        "bundled": encoder.bundle is not None,
        "int8": spec.graph is not None,
    }
