"""Everything in a probe that comes after the backbone, as one module of plain tensor code."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.core.embeddings import Outputs

from .classifier import Classifier
from .scorers import KINDS
from .scorers.base import CLASS_LOGITS, Fitted, Scorer
from .scorers.tau import Temperature

PROBABILITIES = "probabilities"
_ROWS_AT_ONCE = 1024  # bounds the [rows, bank] matrices


class Head(Fitted):
    calibration: Tensor  # [scorers, n]: the scores of known images that were not fitted on
    held_out: Tensor  # the first scorer's, chosen images included: a rough guide for selection

    def __init__(self, scorers: dict[str, Scorer], classifier: Classifier | None) -> None:
        super().__init__("calibration", "held_out")
        self.scorers = scorers
        self.scorer = nn.ModuleDict(scorers)
        self.classifier = classifier
        self.calibration = torch.empty(len(scorers), 0)

    def settings(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in KINDS.items()}
        return {
            "scorers": [
                {"name": name, "kind": kinds[type(scorer)], "settings": scorer.settings}
                for name, scorer in self.scorers.items()
            ],
            "classifier": self.classifier
            and {"on_unit_features": self.classifier.on_unit_features},
        }

    @classmethod
    def from_settings(cls, stored: dict[str, Any]) -> "Head":
        scorers = {s["name"]: KINDS[s["kind"]](**s["settings"]) for s in stored["scorers"]}
        return cls(scorers, stored["classifier"] and Classifier(**stored["classifier"]))

    @property
    def inputs(self) -> set[str]:
        return {"features"}.union(*(scorer.inputs for scorer in self.scorers.values()))

    @property
    def calibration_size(self) -> int:
        return self.calibration.shape[1]

    def with_logits(self, outputs: Outputs) -> Outputs:
        if self.classifier is None:
            return outputs
        return {**outputs, CLASS_LOGITS: self.classifier(outputs["features"])}

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        """`scores` [N, scorers] and, where they apply, `probabilities` and `temperature`."""
        outputs = self.with_logits(outputs)
        scores = [scorer(outputs) for scorer in self.scorers.values()]
        result = {"scores": torch.stack(scores, dim=1)}
        if self.classifier is not None:
            result[PROBABILITIES] = self.classifier.probabilities(outputs[CLASS_LOGITS])
        for scorer, score in zip(self.scorers.values(), scores, strict=True):
            if isinstance(scorer, Temperature):
                result.setdefault("temperature", scorer.temperature(score))
        return result

    @torch.no_grad()
    def in_parts(self, outputs: Outputs) -> dict[str, Tensor]:
        pieces = zip(*(outputs[name].split(_ROWS_AT_ONCE) for name in self.inputs), strict=True)
        with torch.autocast("cpu", enabled=False):
            parts = [self(dict(zip(self.inputs, piece, strict=True))) for piece in pieces]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def ranks(self, scores: Tensor, scorer: int = 0) -> Tensor:
        """1 + the number of calibration scores at least as high; p is this over n + 1."""
        below = torch.searchsorted(self.calibration[scorer], scores.contiguous())
        return 1 + self.calibration_size - below

    def highest_flagged_rank(self, alpha: float) -> int:
        # Whole numbers, so that p <= alpha does not hang on rounding when the two are equal.
        return math.floor(alpha * (self.calibration_size + 1) + 1e-9)

    def threshold(self, alpha: float) -> float | None:
        """An image is flagged when its score is above this."""
        rank = self.highest_flagged_rank(alpha)
        return float(self.calibration[0, -min(rank, self.calibration_size)]) if rank else None


def images_needed(alpha: float) -> int:
    return math.ceil(1 / alpha - 1 - 1e-9)
