"""The report on a training run."""

from typing import Any

import numpy as np

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.files import PathLike
from tau_probe.encode.pipeline import Chunk
from tau_probe.probe.probe import Probe
from . import plots, score
from .digest import PoolDigest
from .page import Block, Page


def write_training_report(
    path: PathLike, probe: Probe, history: list[dict[str, Any]], images: Embeddings
) -> None:
    epochs = list(range(1, len(history) + 1))
    losses = [record["loss"] for record in history]
    charts = [plots.curves("Loss", "epoch", {"loss": (epochs, losses)})]
    if "temperature" in history[0]:
        spread = np.array([record["temperature"] for record in history]).T
        names = ("5th percentile", "median", "95th percentile")
        series = {name: (epochs, row) for name, row in zip(names, spread, strict=True)}
        charts.append(plots.curves("Temperatures of the training views", "epoch", series))
    digest, chunk = PoolDigest(), Chunk.of(images)
    digest.add(probe.detector.score(images), chunk)
    blocks = [
        Block("Training", plots=charts),
        Block("Most uncertain training images", cards=score.first_cards(digest.highest)),
        Block("Most certain training images", cards=score.first_cards(digest.lowest)),
    ]
    Page("Training", score.subtitle(probe), blocks=blocks).write(path)
