"""A detector as JSON and tensors, and back. No name in the JSON is ever imported."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from tau_probe.core.embeddings import Outputs
from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.core.registry import settings_of
from tau_probe.detect.classifier import Classifier, ModelHead
from tau_probe.detect.detector import Detector
from tau_probe.detect.junk import JunkLikeness
from tau_probe.detect.scorers import SCORERS, Scorer
from tau_probe.detect.scorers.negatives import NegativeNames
from tau_probe.detect.scorers.tau import EncoderTau
from .migrations.auto_v1 import Blend
from .migrations.tau_v1 import TauBlend

# Kinds that a saved probe may name, and that a user may not: one name can fit as several kinds.
STORED_ONLY: dict[str, type[Scorer]] = {
    "tau-encoder": EncoderTau,
    "auto-1": Blend,
    "tau-1": TauBlend,
    "negatives": NegativeNames,
}
_ATTRIBUTES = ("classes", "widths", "calibrated", "details", "per_class", "keep_strays", "own_head")
_RULES = ("coverage", "max_error")


def describe(detector: Detector) -> dict[str, Any]:
    """Rebuilds the detector once, to find now a scorer that would load as something else."""
    kinds = {kind: name for name, kind in STORED_ONLY.items()}
    scorers = [
        {
            "name": name,
            "kind": kinds.get(type(s)) or SCORERS.name_of(type(s)),
            "settings": settings_of(s),
        }
        for name, s in detector.scorers.items()
    ]
    description = {
        name: getattr(detector, name) for name in ("alpha", "seed", *_RULES, *_ATTRIBUTES)
    }
    description["junk"] = detector.junk and detector.junk.sources
    classifier = detector.classifier and settings_of(detector.classifier)
    advice = "A scorer's settings must be of JSON types, and what it learns must be in buffers."
    try:
        text = json.dumps(
            description | {"scorers": scorers, "classifier": classifier}, default=list
        )
        twin = rebuild(
            json.loads(text), detector.state_dict(), map(type, detector.scorers.values())
        )
        same = torch.allclose(_trial(twin), _trial(detector), equal_nan=True)
    except (TypeError, AttributeError, RuntimeError, KeyError) as error:
        raise TauProbeError(f"This probe would not load again: {brief(error)}. {advice}") from error
    require(same, f"This probe would score otherwise once loaded. {advice}")
    return json.loads(text)


def rebuild(stored: dict[str, Any], tensors: Outputs, passed: Iterable[type[Scorer]]) -> Detector:
    kinds = {**SCORERS, **STORED_ONLY, **{SCORERS.name_of(kind): kind for kind in passed}}
    for each in stored["scorers"]:
        require(
            each["kind"] in kinds,
            f"The probe's scorer {each['kind']!r} is unknown. If it is your own, register its "
            "class or pass it to Probe.load(..., scorers=[...]). Otherwise upgrade tau-probe.",
        )
    scorers = {each["name"]: kinds[each["kind"]](**each["settings"]) for each in stored["scorers"]}
    detector = Detector(scorers, stored["alpha"], seed=stored["seed"])
    detector.classifier = stored["classifier"] and Classifier(**stored["classifier"])
    if stored["own_head"]:
        detector.classifier = ModelHead()
    detector.junk = stored["junk"] and JunkLikeness(stored["junk"])
    detector.coverage, detector.max_error = (stored[name] for name in _RULES)
    for name in _ATTRIBUTES:
        setattr(detector, name, type(getattr(detector, name))(stored[name]))
    detector.restore(tensors)
    _trial(detector.eval().decide())
    return detector


@torch.no_grad()
def _trial(detector: Detector) -> torch.Tensor:
    """Find now, not in the middle of a pool, that the tensors do not fit the description."""
    device = detector.device
    found = detector(
        {n: torch.ones(1, width, device=device) for n, width in detector.widths.items()}
    )
    shapes = (found.probabilities.shape[1], detector.calibration.shape[:-1])
    if shapes != (len(detector.classes), found.scores.shape[1:]):
        raise ValueError("its tensors do not match its description")
    return found.scores
