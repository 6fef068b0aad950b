"""Which backbone suits some data, judged with no OOD set by leaving classes out."""

import time
import warnings
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import torch

from tau_probe.core import metrics
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeWarning, require
from tau_probe.core.files import PathLike
from tau_probe.data.input_types import Images
from tau_probe.detect.detector import Detector
from tau_probe.detect.fitted_images import sort_images
from tau_probe.detect.scorers import ScorerChoice
from tau_probe.detect.splits import folds, grouped
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.reader import Reader
from tau_probe.probe.encoder_options import BackboneLike, EncoderOptions, choose_encoder, device_of
from tau_probe.probe.probe import fitting_request

_SPLITS, _TIMED_BATCHES = 4, 3


def compare_backbones(
    data: Images,
    backbones: str | Sequence[BackboneLike],
    *,
    scorer: ScorerChoice = "auto",
    root: PathLike | None = None,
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
        seed: The source of the splits.
        **options: How to run each backbone.

    Returns:
        A dict for each: `backbone`, `accuracy`, the splits' mean `auroc` and its deviation
            `auroc_spread`, and the network's `images_a_second`.

    Examples:
        >>> compare_backbones("train/", [model])[0]["accuracy"]
        1.0
    """
    reader = Reader(data, labelled=True, root=root).require_images()
    require(not reader.stored(), "Backbones are compared on images, not on stored features.")
    listed = (
        [name.strip() for name in backbones.split(",")] if isinstance(backbones, str) else backbones
    )
    rows = []
    for backbone in listed:
        detector = Detector(scorer, seed=seed).to(device_of(options))
        options["backbone"] = backbone
        encoder = choose_encoder(reader, **options)
        assert encoder is not None
        accuracy, aurocs = _left_out(detector, reader.read(encoder, fitting_request(detector)))
        name = backbone if isinstance(backbone, str) else encoder.spec.title
        quality = {
            "accuracy": accuracy,
            "auroc": float(np.mean(aurocs)),
            "auroc_spread": float(np.std(aurocs)),
        }
        rows.append({"backbone": name, **quality, "images_a_second": _speed(encoder)})
    return rows


def _left_out(detector: Detector, images: Embeddings) -> tuple[float, list[float]]:
    data = sort_images(images, detector.seed)
    known, images = data.known, data.images
    splits = list(folds(known, data.fair, grouped(known, images.groups)[0]))
    require(
        known.classes >= 3 and splits,
        "Comparing backbones leaves classes out, so it needs three, of several images each.",
    )
    order, aurocs = torch.randperm(known.classes, generator=known.generator()), []
    unseen = max(1, round(known.classes / 3))
    with warnings.catch_warnings():  # They are about thresholds, which nothing here uses.
        warnings.simplefilter("ignore", TauProbeWarning)
        answers = detector.fit(images).answers
        accuracy = float((answers.predicted == answers.targets).double().mean())
        for number in range(_SPLITS):
            new = torch.isin(known.targets, order.roll(number * unseen)[:unseen])
            fitted, held = (rows[~new[rows]] for rows in splits[number % len(splits)])
            score = detector.fit(images[fitted]).score(images).score
            aurocs += [metrics.auroc(score[held.numpy()], score[new.numpy()])] if len(held) else []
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
