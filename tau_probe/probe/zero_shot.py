"""A detector from class names alone, by maximum concept matching with a CLIP backbone."""

from collections.abc import Sequence

from torch import nn

from tau_probe.core.errors import TauProbeError, require, warn
from tau_probe.core.spellings import Spellings
from tau_probe.detect.classifier import Classifier
from tau_probe.detect.detector import Detector
from tau_probe.detect.scorers.negatives import NegativeNames
from tau_probe.detect.scorers.words import embed_words
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader


def detector_for_names(
    classes: str | Sequence[str],
    negatives: str | Sequence[str] | None,
    encoder: Encoder | None,
    asked: Detector,
    calibration: Reader | None,
) -> Detector:
    spell, detector = Spellings(), Detector("msp", asked.alpha, per_class=asked.per_class)
    listed = classes.split(",") if isinstance(classes, str) else classes
    names = list(dict.fromkeys(filter(None, (spell(name.strip(), "--classes") for name in listed))))
    require(
        len(names) > 1 or (names and negatives),
        "Concept matching compares classes, so name at least two.",
    )
    if encoder is None:
        raise TauProbeError("Class names need a CLIP backbone: name one with --backbone.")
    encode = encoder.backbone().network.encode_text
    detector.classifier = Classifier.from_text(*embed_words(names, encode))
    detector.scorers = nn.ModuleDict(
        {"negatives": NegativeNames.from_text(names, negatives, encode)}
        if negatives
        else {"mcm": detector.scorers["msp"]}
    )
    detector.classes, detector.details = names, {"images": 0}
    detector.widths = {"features": encoder.spec.widths["features"]}
    detector.to(asked.device).decide()
    if calibration is not None:
        detector.calibrate(calibration.read(encoder, Request()))
    elif shortfall := detector.shortfall():
        warn(shortfall)
    return detector
