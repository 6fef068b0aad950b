"""What a fitted probe knows, apart from its backbone, and how embeddings become that."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError, some, warn

from .classifier import Classifier
from .detector import Head, images_needed
from .fitting import Fit, fit_head
from .known_images import Memory, Prepared, check_finite, distinct_rows, prepare
from .scorers.base import Scorer
from .scorers.from_logits import MaxSoftmax

RELIABLE_DIRECTION = 0.7
OUT_OF_FOLD, SEPARATE, UNCALIBRATED = "out-of-fold", "separate", "none"


@dataclass
class State:
    head: Head
    classes: list[str]
    alpha: float
    widths: dict[str, int]  # of the backbone outputs that the head reads
    calibrated: str  # OUT_OF_FOLD, SEPARATE or UNCALIBRATED
    memory: Memory
    details: dict[str, Any] = field(default_factory=dict)  # JSON, for people to read

    def shortfall(self, alpha: float) -> str | None:
        """Why nothing can be flagged at this alpha, if so."""
        have, need = self.head.calibration_size, images_needed(alpha)
        if have >= need:
            return None
        start = f"has {have} calibration images" if have else "has no threshold"
        return (
            f"This probe {start}, and alpha {alpha:g} needs {need} calibration images, so no image "
            "can be flagged. Scores still rank the pool. Fit on more images, or pass --calibration."
        )


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise TauProbeError(f"alpha must be between 0 and 1, not {alpha}.")


def fit_state(
    embeddings: Embeddings,
    names: list[str],
    alpha: float,
    calibration: Embeddings | None,
    seed: int,
    *,
    trained_on: bool = False,
) -> State:
    """`trained_on` says that the backbone learned from these images, so no fold of them is new."""
    check_alpha(alpha)
    data = prepare(embeddings, seed)
    fit = fit_head(data.known, names, data.fair, calibrate=not trained_on)
    counts = data.known.targets.bincount().tolist()
    details = {
        "images": len(data.known),
        "class_counts": dict(zip(data.classes, counts, strict=False)),
        "left_out": dict(data.left_out),
        "direction": fit.directions,
        "seed": seed,
    }
    calibrated = OUT_OF_FOLD if fit.head.calibration_size else UNCALIBRATED
    widths = {name: embeddings.outputs[name].shape[1] for name in sorted(fit.head.inputs)}
    state = State(fit.head, data.classes, alpha, widths, calibrated, data.memory, details)
    if calibration is not None:
        _calibrate(state, calibration, confidence_too=trained_on)
    elif not trained_on:
        _warn_of_unfair_folds(data, fit, alpha)
    _warn_of_weaknesses(state)
    return state


def zero_shot_state(
    classes: list[str], classifier: Classifier, alpha: float, calibration: Embeddings | None
) -> State:
    check_alpha(alpha)
    width = classifier.weight.shape[1]
    scorers: dict[str, Scorer] = {"mcm": MaxSoftmax()}
    memory = Memory(torch.empty(0, 32, dtype=torch.uint8), Embeddings(torch.empty(0, width)))
    state = State(
        Head(scorers, classifier), classes, alpha, {"features": width}, UNCALIBRATED, memory
    )
    state.details = {"images": 0}
    if calibration is not None:
        _calibrate(state, calibration, confidence_too=False)
    _warn_of_weaknesses(state)
    return state


def check_inputs(state: State, embeddings: Embeddings) -> None:
    for name, given in embeddings.outputs.items():
        if name in state.widths and given.shape[1:] != (state.widths[name],):
            raise TauProbeError(
                f"The probe takes {name} shaped [N, {state.widths[name]}], not {list(given.shape)}."
            )
    if missing := sorted(state.head.inputs - embeddings.outputs.keys()):
        raise TauProbeError(
            f"This probe also reads the backbone's {' and '.join(missing)}, so plain features are "
            "not enough. Pass Embeddings from probe.embed(images) or `embed --backbone PROBE`, or "
            "fit with --pooled-only."
        )


def _calibrate(state: State, images: Embeddings, *, confidence_too: bool) -> None:
    check_finite(images)
    images = images[[row for row in distinct_rows(images) if images.labels[row] != JUNK]]
    if not len(images):
        raise TauProbeError("The calibration data holds no images.")
    check_inputs(state, images)
    state.memory.check_unseen(images, "calibration")
    labels = {label for label in images.labels if label}
    if state.classes and (strangers := sorted(labels - set(state.classes))):
        raise TauProbeError(
            f"The calibration data has classes that were not fitted: {some(strangers)}. It must "
            "hold known images only."
        )
    if chosen := Counter(picked for picked in images.picked if picked not in ("", "random")):
        warn(
            f"{chosen.total()} calibration images were chosen by a strategy, so are no fair sample."
        )
    head = state.head
    head.calibration = head.in_parts(images.outputs)["scores"].T.sort().values.contiguous()
    head.held_out = head.calibration[0].clone()
    state.calibrated = SEPARATE
    rows = [row for row, label in enumerate(images.labels) if label]
    if confidence_too and head.classifier is not None and rows:
        targets = torch.tensor([state.classes.index(images.labels[row] or "") for row in rows])
        head.classifier.calibrate(head.classifier(images.features[rows]), targets)


def _warn_of_unfair_folds(data: Prepared, fit: Fit, alpha: float) -> None:
    if not data.fair.all() and fit.head.calibration_size < images_needed(alpha):
        warn(
            f"{int((~data.fair).sum())} images were chosen by a selection strategy, so they cannot "
            "calibrate the threshold. Label some random picks too: `select --random-share 0.2`."
        )
    held = set(data.known.targets[fit.held_out].tolist())
    counts = data.known.targets.bincount().tolist()
    lone = [name for i, name in enumerate(data.classes) if i not in held and counts[i] == 1]
    if lone:
        warn(
            f"A class with one image cannot be calibrated, so more of its images may be flagged "
            f"than alpha says: {some(lone)}."
        )


def _warn_of_weaknesses(state: State) -> None:
    if shortfall := state.shortfall(state.alpha):
        warn(shortfall)
    for name, auroc in state.details.get("direction", {}).items():
        if auroc < RELIABLE_DIRECTION:
            warn(
                f"{name} is unreliable on this data: it ranks scrambled images above real ones "
                f"only {auroc:.0%} of the time. Prefer `auto`, or check it with `eval`."
            )
