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
        model, self._calibration = detector.model, detector.calibration
        self.nearest = NearestKnown(model.fitted_images.sample)
        self._relative = PathWriter(folder)
        self.columns = COLUMNS | dict.fromkeys(list(model.scorers)[1:], float)
        if any(scorer.floor is not None for scorer in model.scorers.values()):
            self.columns["temperature"] = float
        self.columns |= {"nearest_known": str, "group": int}
        if self._calibration.coverage:
            self.columns["prediction_set"] = str
        if self._calibration.max_error:
            self.columns["abstain"] = bool
        if probabilities:
            self.columns["probabilities"] = str
        if model.locates:
            self.columns["box"] = str

    def __call__(self, chunk: Chunk, scores: Scores) -> Iterator[dict[str, Any]]:
        nearest = iter(self.nearest(chunk.embeddings.features))
        for row, (record, place) in enumerate(zip(scores.records(), chunk.places(), strict=True)):
            record |= place
            most_alike = "" if chunk.errors[row] else next(nearest)
            record["abstain"] = bool(scores.abstain[row])
            if record["error"]:
                record["is_ood"] = None  # In a table, the reason beside it says what happened.
            else:
                record["nearest_known"] = portable(self._relative(most_alike))
                record["box"] = _json(record["box"]) if record.get("box") else None
                if "prediction_set" in self.columns:
                    record["prediction_set"] = _json(scores.prediction_set[row])
                if "probabilities" in self.columns:
                    values = np.round(scores.probabilities[row].astype(float), 6).tolist()
                    record["probabilities"] = _json(dict(zip(scores.classes, values, strict=True)))
            yield record

    def flag_at(self, alpha: float, record: dict[str, Any]) -> None:
        """Decide a row again, at the alpha that the pool's false discovery rate came to."""
        if record["error"]:
            return
        if self._calibration.flags(record["p_value"], alpha):
            record.update(is_ood=True, abstain=True)
        else:  # It may still abstain: `max_error` holds only for what the probe's alpha accepts.
            record.update(is_ood=False, box=None)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
