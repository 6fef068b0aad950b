"""The test sets of an evaluation, as one probe scores them, and their figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tau_probe.core import metrics
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, some
from tau_probe.data.datasets.masks import Masks
from tau_probe.detect.detector import Detector
from tau_probe.detect.evaluation import (
    Measured,
    class_metrics,
    decision_metrics,
    flagged_share,
    in_new_class,
    score_test_set,
    usable_test_images,
)
from .eval_masks import located

ID = "id"


@dataclass
class ScoredSets:
    """`known` starts with `ID`, and the shifted sets follow."""

    detector: Detector
    known: dict[str, Measured] = field(default_factory=dict)
    unfamiliar: dict[str, Measured] = field(default_factory=dict)
    # For the images of new classes, the known set that they came in. Others are set against `ID`.
    came_with: dict[str, str] = field(default_factory=dict)
    masks: Mapping[str, Masks] = field(default_factory=dict)

    def add_known(self, name: str, images: Embeddings) -> None:
        """Its images of classes that the probe lacks become an unfamiliar set."""
        images = usable_test_images(self.detector, images, name)
        is_new = in_new_class(self.detector, images)
        self.known[name] = score_test_set(self.detector, images[~is_new], name)
        if is_new.any():
            new = f"{name}: new classes"
            self.came_with[new] = name
            self.add_unfamiliar(new, images[is_new])

    def add_unfamiliar(self, name: str, images: Embeddings) -> None:
        images = usable_test_images(self.detector, images, name)
        found = score_test_set(self.detector, images, name, unfamiliar=True)
        _check_apart(self.known[ID].embeddings, found.embeddings, name)
        self.unfamiliar[name] = found

    def baseline(self, name: str) -> str:
        """The known set that an unfamiliar one is told from."""
        return self.came_with.get(name, ID)

    def new_classes(self) -> list[str]:
        sets = (self.unfamiliar[name].embeddings for name in self.came_with)
        return sorted({label for images in sets for label in images.labels if label})

    def detection(
        self, name: str, known: Measured, other: Measured, seed: int
    ) -> list[dict[str, Any]]:
        """A row for each scorer. `other` is the unfamiliar set `name`, or a part of it."""
        rows = []
        for index, scorer in enumerate(self.detector.scorers):
            pair = known.scores[:, index], other.scores[:, index]
            low, high = metrics.auroc_interval(*pair, seed)
            rows.append(
                {
                    "scorer": scorer,
                    "ood": name,
                    "images": len(other),
                    "auroc": metrics.auroc(*pair),
                    "auroc_low": low,
                    "auroc_high": high,
                    "aupr": metrics.aupr(*pair),
                    "fpr95": metrics.fpr_at_95_tpr(*pair),
                    "false_alarm": flagged_share(self.detector, known, index),
                    "detected": flagged_share(self.detector, other, index),
                }
            )
        if name in self.masks:  # Only the first scorer gives maps.
            rows[0] |= located(known, other, self.masks[name])
        return rows

    def classification(self, name: str, data: Measured) -> dict[str, Any]:
        """`data` is the known set `name`, or a part of it."""
        quality: Mapping[str, float | None] = dict.fromkeys(("accuracy", "ece", "nll", "brier"))
        if len(data.targets):
            quality = metrics.classification(data.probabilities, data.targets)
        return {
            "data": name,
            "images": len(data),
            **quality,
            "flagged": flagged_share(self.detector, data),
            **decision_metrics(self.detector, data),
            **class_metrics(self.detector.classes, data),
        }


def _check_apart(known: Embeddings, other: Embeddings, name: str) -> None:
    inside = set(known.identities())
    if shared := [other.name(i) for i, key in enumerate(other.identities()) if key in inside]:
        ours = argument("known", flag="--id")
        raise TauProbeError(
            f"{len(shared):,} images are in both {ours} and {name}: {some(shared)}."
        )
