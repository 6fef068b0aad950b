"""A detector as JSON and tensors, and back. No name in the JSON is ever imported."""

import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

import torch
from torch import Tensor

from tau_probe.core.embeddings import Outputs
from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.core.registry import settings_of
from tau_probe.detect.calibration import Calibration
from tau_probe.detect.classifier import Classifier, ModelHead
from tau_probe.detect.detector import Detector
from tau_probe.detect.junk import JunkLikeness
from tau_probe.detect.model import FitSummary
from tau_probe.detect.scorers import SCORERS, Scorer
from tau_probe.detect.scorers.negatives import NegativeNames
from tau_probe.detect.scorers.tau import EncoderTau
from tau_probe.detect.settings import FitSettings
from .migrations.scorers_v1 import AutoV1, TauV1

# Kinds that a saved probe may name, and that a user may not: one name can fit as several kinds.
_STORED_ONLY: dict[str, type[Scorer]] = {
    "tau-encoder": EncoderTau,
    "auto-1": AutoV1,
    "tau-1": TauV1,
    "negatives": NegativeNames,
}
# How the start of a name in `Detector.state_dict` is spelled in the file. The first match counts.
_STORED_PREFIXES = {
    "calibration.scores": "calibration",
    "calibration.predicted": "calibration_classes",
    "calibration.source_scores": "calibration_sources",
    "calibration.classifier.": "answers.",
    "model.known_scores": "held_out",
    "model.": "",
}
_CALIBRATION_FIELDS = ("source_sizes", "units", "effective_units", "lacks")
# Every setting is stored under its own name, but these two, which the model itself records.
_SETTINGS = [
    each.name for each in fields(FitSettings) if each.name not in ("classifier", "classes")
]


def tensors_of(detector: Detector) -> dict[str, Tensor]:
    return {_stored_name(name): value for name, value in detector.state_dict().items()}


def _stored_name(name: str) -> str:
    prefix = next(prefix for prefix in _STORED_PREFIXES if name.startswith(prefix))
    return _STORED_PREFIXES[prefix] + name.removeprefix(prefix)


def describe(detector: Detector) -> dict[str, Any]:
    """Rebuilds the detector once, to find now a scorer that would load as something else."""
    advice = "A scorer's settings must be of JSON types, and what it learns must be in buffers."
    try:
        text = json.dumps(_description(detector), default=list)
        twin = rebuild(json.loads(text), tensors_of(detector), map(type, detector.scorers.values()))
        same = torch.allclose(_trial_scores(twin), _trial_scores(detector), equal_nan=True)
    except (TypeError, AttributeError, RuntimeError, KeyError) as error:
        raise TauProbeError(f"This probe would not load again: {brief(error)}. {advice}") from error
    require(same, f"This probe would score otherwise once loaded. {advice}")
    return json.loads(text)


def _description(detector: Detector) -> dict[str, Any]:
    model, calibration = detector.model, detector.calibration
    kinds = {kind: name for name, kind in _STORED_ONLY.items()}
    scorers = [
        {
            "name": name,
            "kind": kinds.get(type(scorer)) or SCORERS.name_of(type(scorer)),
            "settings": settings_of(scorer),
        }
        for name, scorer in model.scorers.items()
    ]
    summary = {name: value for name, value in asdict(model.summary).items() if value is not None}
    return {
        **{name: getattr(detector.settings, name) for name in _SETTINGS},
        "scorers": scorers,
        "classifier": None if model.classifier is None else settings_of(model.classifier),
        "own_head": detector.settings.uses_model_head,
        "junk": None if model.junk is None else model.junk.sources,
        "classes": model.classes,
        "widths": model.widths,
        "trained_on": model.trained_on,
        "calibrated": calibration.kind,
        "alpha": calibration.alpha,
        "coverage": calibration.coverage,
        "max_error": calibration.max_error,
        **{name: getattr(calibration, name) for name in _CALIBRATION_FIELDS},
        "details": summary | {"flagged_by_class": calibration.flagged_by_class},
    }


def rebuild(stored: dict[str, Any], tensors: Outputs, passed: Iterable[type[Scorer]]) -> Detector:
    """A setting that is newer than the probe takes its default."""
    details = stored["details"]
    detector = Detector(
        _scorers(stored["scorers"], passed),
        classifier="model" if stored["own_head"] else "linear",
        **{name: stored[name] for name in _SETTINGS if name in stored},
    )
    model = detector.model
    if stored["own_head"]:
        model.classifier = ModelHead(**stored["classifier"])
    elif stored["classifier"]:
        model.classifier = Classifier(**stored["classifier"])
    if stored["junk"]:
        model.junk = JunkLikeness(stored["junk"])
    model.classes, model.widths = list(stored["classes"]), dict(stored["widths"])
    model.summary = FitSummary(
        **{each.name: details[each.name] for each in fields(FitSummary) if each.name in details}
    )
    model.trained_on = stored.get("trained_on", model.summary.training is not None)

    calibration = Calibration(model, stored["alpha"], per_class=detector.settings.per_class)
    calibration.kind = stored["calibrated"]
    calibration.flagged_by_class = details.get("flagged_by_class", {})
    calibration.coverage, calibration.max_error = stored["coverage"], stored["max_error"]
    for name in _CALIBRATION_FIELDS:
        setattr(calibration, name, stored[name])
    detector.calibration = calibration
    detector.restore({name: tensors[_stored_name(name)] for name in detector.state_dict()})
    calibration.set_rules()
    _trial_scores(detector.eval())
    return detector


def _scorers(stored: list[dict[str, Any]], passed: Iterable[type[Scorer]]) -> dict[str, Scorer]:
    kinds = {**SCORERS, **_STORED_ONLY, **{SCORERS.name_of(kind): kind for kind in passed}}
    for each in stored:
        require(
            each["kind"] in kinds,
            f"The probe's scorer {each['kind']!r} is unknown. If it is your own, register its "
            "class or pass it to Probe.load(..., scorers=[...]). Otherwise upgrade tau-probe.",
        )
    return {each["name"]: kinds[each["kind"]](**each["settings"]) for each in stored}


@torch.no_grad()
def _trial_scores(detector: Detector) -> Tensor:
    """Find now, not in the middle of a pool, that the tensors do not fit the description."""
    widths, device = detector.model.widths, detector.device
    found = detector({name: torch.ones(1, width, device=device) for name, width in widths.items()})
    same_classes = found.probabilities.shape[1] == len(detector.classes)
    same_scorers = detector.calibration.scores.shape[:-1] == found.scores.shape[1:]
    if not (same_classes and same_scorers):
        raise ValueError("its tensors do not match its description")
    return found.scores
