"""The rows of `scores.csv`."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tau_probe.core.files import PathLike
from tau_probe.data.tables.paths import PathWriter, portable
from tau_probe.detect.detector import Detector
from tau_probe.detect.lookalikes import NearestKnown
from tau_probe.detect.scores import COLUMNS, Scores
from tau_probe.encode.pipeline import Chunk


class ScoreRows:
    """`folder` is what `nearest_known` is relative to. `group` is left for the whole pool."""

    def __init__(self, detector: Detector, folder: PathLike, probabilities: bool = False) -> None:
        self.nearest, self._relative = (
            NearestKnown(detector.fitted_images.sample),
            PathWriter(folder),
        )
        self._can_flag = not detector.shortfall()
        heated = any(scorer.floor is not None for scorer in detector.scorers.values())
        further = [*detector.scorers][1:] + ["temperature"] * heated
        self.columns = (
            COLUMNS | dict.fromkeys(further, float) | {"nearest_known": str, "group": int}
        )
        asked = {
            "prediction_set": detector.coverage,
            "abstain": detector.max_error,
            "probabilities": probabilities,
            "box": detector.locates,
        }
        self.columns |= {name: bool if name == "abstain" else str for name in asked if asked[name]}

    def __call__(self, chunk: Chunk, scores: Scores) -> Iterator[dict[str, Any]]:
        nearest = iter(self.nearest(chunk.embeddings.features))
        for row, record in enumerate(scores.records()):
            like = "" if chunk.errors[row] else next(nearest)
            record["abstain"] = bool(scores.abstain[row])
            if not self._can_flag:  # `false` would claim that it had been found familiar.
                record["is_ood"] = None
            if not record["error"]:
                record["nearest_known"] = portable(self._relative(like))
                record["box"] = record.get("box") and _json(record["box"])
                if "prediction_set" in self.columns:
                    record["prediction_set"] = _json(scores.prediction_set[row])
                if "probabilities" in self.columns:
                    values = np.round(scores.probabilities[row].astype(float), 6).tolist()
                    record["probabilities"] = _json(dict(zip(scores.classes, values, strict=True)))
            yield record


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
