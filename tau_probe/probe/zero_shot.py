"""A probe from class names alone, by maximum concept matching with a CLIP backbone."""

from collections.abc import Sequence
from typing import Any

from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike
from tau_probe.data.labels import Spellings
from tau_probe.detect.classifier import Classifier
from tau_probe.detect.state import State, zero_shot_state
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader

from .choosing import BackboneChoice

PROMPT = "a photo of a {}."


def fit_names(
    classes: str | Sequence[str],
    choice: BackboneChoice,
    alpha: float,
    calibration: Any,
    root: PathLike | None,
) -> tuple[State, Encoder]:
    spell = Spellings()
    listed = classes.split(",") if isinstance(classes, str) else classes
    names = list(dict.fromkeys(filter(None, (spell(name.strip(), "--classes") for name in listed))))
    if len(names) < 2:
        raise TauProbeError("Concept matching compares classes, so name at least two.")
    held = None if calibration is None else Reader(calibration, labelled=True, root=root)
    encoder = choice.encoder(held)
    if encoder is None:
        raise TauProbeError("Class names need a CLIP backbone: name one with --backbone.")
    prompts = [PROMPT.format(name.replace("_", " ")) for name in names]
    classifier = Classifier.from_text(*encoder.backbone().network.encode_text(prompts))
    return zero_shot_state(
        names, classifier, alpha, held.read(encoder, Request()) if held else None
    ), encoder
