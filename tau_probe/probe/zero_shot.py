"""A detector from class names alone, by maximum concept matching with a CLIP backbone."""

from collections.abc import Sequence

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.spellings import Spellings
from tau_probe.detect.calibration import Calibration
from tau_probe.detect.classifier import Classifier
from tau_probe.detect.detector import Detector
from tau_probe.detect.scorers import MaxSoftmax, Scorer
from tau_probe.detect.scorers.negatives import NegativeNames
from tau_probe.detect.scorers.words import embed_words
from tau_probe.detect.settings import class_names
from tau_probe.encode.encoder import Encoder


def detector_for_names(
    classes: str | Sequence[str],
    negatives: str | Sequence[str] | None,
    encoder: Encoder | None,
    *,
    alpha: float,
    per_class: bool,
) -> Detector:
    """It has no threshold until it is calibrated."""
    spell = Spellings()
    spelled = [spell(name.strip(), argument("classes")) for name in class_names(classes)]
    names = list(dict.fromkeys(name for name in spelled if name))
    require(
        len(names) > 1 or (names and negatives),
        "Concept matching compares classes, so name at least two.",
    )
    if encoder is None:
        raise TauProbeError(
            f"Class names need a CLIP backbone: name one as {argument('backbone')}."
        )
    encode = encoder.backbone().network.encode_text
    classifier = Classifier.from_text(*embed_words(names, encode))
    scorers: dict[str, Scorer] = {"mcm": MaxSoftmax()}
    if negatives:
        scorers = {"negatives": NegativeNames.from_text(names, negatives, encode)}
    detector = Detector(scorers, alpha, per_class=per_class)
    model = detector.model
    model.classifier, model.classes = classifier, names
    model.widths = {"features": encoder.spec.widths["features"]}
    detector.calibration = Calibration(model, alpha, per_class=per_class)
    return detector
