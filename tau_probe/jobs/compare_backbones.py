"""Which backbone suits some data, judged with no OOD set by leaving classes out."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch

from tau_probe.core import metrics
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import require
from tau_probe.core.files import PathLike
from tau_probe.data.input_types import Images
from tau_probe.detect.detector import Detector
from tau_probe.detect.fit_data import FitData
from tau_probe.detect.model_fit import fit_model
from tau_probe.detect.scorers import ScorerChoice
from tau_probe.detect.settings import FitSettings
from tau_probe.detect.splits import find_groups, folds, without_classes
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.reader import Reader
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import BackboneLike, EncoderOptions, EncoderSettings
from tau_probe.probe.probe import fitting_request

_SPLITS = 4  # Each costs a fit, and a mean of four steadies the choice of classes.
_TIMED_BATCHES = 3


def compare_backbones(
    data: Images,
    backbones: str | Sequence[BackboneLike],
    *,
    scorer: ScorerChoice = "auto",
    root: PathLike | None = None,
    fps: float | None = None,
    seed: int = 0,
    **options: Unpack[EncoderOptions],
) -> list[dict[str, Any]]:
    """Measure each backbone on labelled images of three or more classes.

    Accuracy is out of fold. Each of four splits then fits on two thirds of the classes, and tells
    held-out images of those from the other classes' images.

    Args:
        data: The labelled images.
        backbones: Names joined by commas, or a list of names and modules.
        scorer: The scorer to measure.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        seed: The source of the splits.
        **options: How to run each backbone.

    Returns:
        A dict for each: `backbone`, `accuracy`, the splits' mean `auroc` and its deviation
            `auroc_spread`, and the network's `images_a_second`.

    Examples:
        >>> compare_backbones("train/", [model])[0]["accuracy"]
        1.0
    """
    reader = Reader(data, labelled=True, root=root, fps=fps).require_images()
    require(not reader.stored(), "Backbones are compared on images, not on stored features.")
    listed = (
        [name.strip() for name in backbones.split(",")] if isinstance(backbones, str) else backbones
    )
    rows = []
    for backbone in listed:
        settings = replace(EncoderSettings(**options), backbone=backbone)
        encoder = choose_encoder(reader, settings)
        assert encoder is not None
        images = reader.read(encoder, fitting_request(Detector(scorer, seed=seed)))
        accuracy, aurocs = _accuracy_and_aurocs(images, scorer, seed, settings.torch_device())
        name = backbone if isinstance(backbone, str) else encoder.spec.title
        quality = {
            "accuracy": accuracy,
            "auroc": float(np.mean(aurocs)),
            "auroc_spread": float(np.std(aurocs)),
        }
        rows.append({"backbone": name, **quality, "images_a_second": _speed(encoder)})
    return rows


def _accuracy_and_aurocs(
    images: Embeddings, scorer: ScorerChoice, seed: int, device: torch.device
) -> tuple[float, list[float]]:
    labelled = [row for row, label in enumerate(images.labels) if label]
    data = FitData.of(images[labelled] if labelled else images, seed)
    known, images = data.known, data.images
    splits = list(folds(known, data.is_random, find_groups(known, images.rows)))
    require(
        known.classes >= 3 and splits,
        "Comparing backbones leaves classes out, so it needs three, of several images each.",
    )
    fit = partial(fit_model, scorers=scorer, settings=FitSettings(seed=seed), device=device)
    held_out = fit(images).held_out
    accuracy = float((held_out.logits.argmax(1) == held_out.targets).double().mean())
    aurocs = []
    for (fitted, held), new in without_classes(known, splits, _SPLITS):
        if len(held):
            scores = fit(images[fitted]).model.predict(images).scores[:, 0]
            aurocs.append(metrics.auroc(scores[held].numpy(), scores[new].numpy()))
    return accuracy, aurocs


def _speed(encoder: Encoder) -> float:
    """Of the network alone, so that a cache cannot flatter it."""
    settings, run = encoder.spec.preprocessing, encoder.runner()
    pixels = torch.zeros(encoder.runtime.batch_for(settings), *settings.size, 3, dtype=torch.uint8)
    run(pixels)
    started = time.perf_counter()
    for _ in range(_TIMED_BATCHES):
        run(pixels)
    return _TIMED_BATCHES * len(pixels) / (time.perf_counter() - started)
