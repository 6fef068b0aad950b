"""The Detector: the one place where a score becomes a p-value and a flag."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tau_probe.core.embeddings import JUNK, Embeddings, Features, Labels, Outputs, as_embeddings
from tau_probe.core.errors import TauProbeError, require, some, warn
from .batches import FittingSet
from .classifier import Classifier, with_logits
from .cross_fitting import cross_fit
from .fitted_images import RANDOM_PICKS, FittedImages, check_finite, distinct_rows, sort_images
from .folds import folds
from .scorers import SCORERS, Scorer, ScorerChoice
from .scorers.base import FittedModule
from .scores import COLUMNS, NOT_FINITE, Scores, Verdicts, with_failures
from .weaknesses import warn_of_fit

OUT_OF_FOLD, SEPARATE, UNCALIBRATED = "out-of-fold", "separate", "none"
_ROWS_AT_ONCE = 1024  # bounds the [rows, bank] matrices
_ROUNDING = 1 + 3e-7  # so that a p-value equal to alpha is flagged in float32 too

Values = TypeVar("Values", Tensor, np.ndarray)


class Detector(FittedModule):
    """Embeddings to `Scores`: scorers, a classifier, and the calibration that flags an image.

    It is an `nn.Module`. Calling it gives tensors, and is what `export` traces; scoring follows
    `.to(device)`.

    Args:
        scorers: Names such as `"knn:k=5,fre"`, or `Scorer` instances, which are copied. The first
            gives `score`, `p_value` and `is_ood`.
        alpha: The share of known images to flag.
        seed: The source of every random choice in `fit`.

    Attributes:
        scorers: The scorers by name. A second of one kind is named as in `knn-2`.
        classes: The class names, in the order of `probabilities`.

    Example:
        >>> detector = Detector(["auto", scorers.KNN(k=5)], alpha=0.05).fit(features, labels)
        >>> result = detector.score(novel)
        >>> bool(result.is_ood.all()), list(result.scores)
        (True, ['auto', 'knn'])
    """

    calibration: Tensor  # [scorers, n]: the sorted scores of known images that were not fitted on
    held_out: Tensor  # the first scorer's, chosen images included: a rough guide for selection

    def __init__(self, scorers: ScorerChoice = "auto", alpha: float = 0.05, *, seed: int = 0):
        super().__init__("calibration", "held_out")
        self.alpha, self.seed = check_alpha(alpha), seed
        self._unfitted = _named(SCORERS.build_all(scorers))
        self.scorers: Any = nn.ModuleDict(copy.deepcopy(self._unfitted))
        self.classifier: Classifier | None = None
        self.classes: list[str] = []
        self.widths: dict[str, int] = {}  # of the backbone outputs that scoring reads
        self.calibration, self.calibrated = torch.empty(len(self.scorers), 0), UNCALIBRATED
        self.fitted_images = FittedImages()
        self.details: dict[str, Any] = {}  # JSON, for people to read

    def fit(
        self,
        features: Features,
        labels: Labels | None = None,
        *,
        calibration: Features | None = None,
        trained_on: bool = False,
    ) -> Self:
        """Learn the known images, and calibrate out of fold.

        Args:
            features: An array or tensor [N, D], or `Embeddings`, which may carry the labels.
            labels: N labels of any type. `_junk` is outside every class.
            calibration: Other known images, to set the threshold on instead.
            trained_on: The backbone learned from these images, so they cannot calibrate.

        Returns:
            The detector.
        """
        with self._fitting():
            data = sort_images(as_embeddings(features, labels), self.seed)
            known, self.classes, self.fitted_images = data.known, data.classes, data.fitted_images
            scorers = {name: _prepared(name, s, known) for name, s in self._unfitted.items()}
            self.scorers = nn.ModuleDict(scorers)
            self.classifier = Classifier() if known.classes else None
            skip_folds = trained_on and not any(scorer.tunes for scorer in scorers.values())
            splits = [] if skip_folds else folds(known, data.fair)
            found = cross_fit(scorers, self.classifier, known, splits)
            inputs = {"features"}.union(*(scorer.inputs for scorer in scorers.values()))
            self.widths = {name: known[name].shape[1] for name in sorted(inputs)}
            self.details = data.summary() | {"direction": found.directions, "seed": self.seed}
            usable = found.scores[:, :0] if trained_on else found.scores
            self._set_calibration(usable[:, data.fair[found.rows[: usable.shape[1]]]], OUT_OF_FOLD)
            self.held_out = usable[0].sort().values
            if (
                self.classifier
                and found.logits is not None
                and known.classes > 1
                and not trained_on
            ):
                self.classifier.calibrate(found.logits, known.targets[found.rows])
        if calibration is not None:
            self.calibrate(calibration, confidence=trained_on)
        own_folds = calibration is None and not trained_on
        warn_of_fit(data, found, own_folds=own_folds, shortfall=self.shortfall())
        return self

    def calibrate(self, features: Features, *, confidence: bool = False) -> Self:
        images = as_embeddings(features)
        check_finite(images)
        images = images[[row for row in distinct_rows(images) if images.labels[row] != JUNK]]
        require(len(images), "The calibration data holds no images.")
        self.fitted_images.check_unseen(images, "calibration")
        targets = self.targets_of(images, "calibration", "It must hold known images only.")
        if chosen := sum(picked not in RANDOM_PICKS for picked in images.picked):
            warn(f"{chosen} calibration images were chosen by a strategy, so are no fair sample.")
        with self._fitting():
            self._set_calibration(self.verdicts(images).scores.T, SEPARATE)
            self.held_out = self.calibration[0].clone()
            if confidence and self.classifier and (labelled := targets >= 0).any():
                logits = self.classifier(images.features[labelled])
                self.classifier.calibrate(logits, targets[labelled])
        return self

    def forward(self, outputs: Tensor | Outputs) -> Verdicts:
        """Features [N, D], or the backbone's outputs by name, to tensors. Nothing is checked."""
        named = outputs if isinstance(outputs, Mapping) else {"features": outputs}
        batch = with_logits(self.classifier, named)
        each = [scorer(batch) for scorer in self.scorers.values()]
        score, scores = each[0], torch.stack(each, dim=1)
        label = torch.full_like(score, -1, dtype=torch.long)
        confidence = temperature = torch.full_like(score, torch.nan)
        probabilities = scores[:, :0]
        if self.classifier is not None:
            probabilities = self.classifier.probabilities(batch.class_logits)
            label, confidence = probabilities.argmax(1), probabilities.amax(1)
        for scorer, minus_u in reversed(list(zip(self.scorers.values(), each, strict=True))):
            if scorer.floor is not None:
                temperature = scorer.floor * (1 + minus_u.clamp(max=80).exp())  # floor / sigmoid(u)
        p_value = self.p_values(score)
        flags = self.flags(p_value)
        return Verdicts(
            score, p_value, flags, label, confidence, temperature, scores, probabilities
        )

    def score(self, features: Features) -> Scores:
        """Score an array or tensor [N, D], or `Embeddings`. A row with a NaN gets an `error`."""
        images = as_embeddings(features)
        found = self.verdicts(images)
        finite = found.scores.isfinite().all(1) & images.features.isfinite().all(1)
        kept = {
            name: value[finite].numpy() for name, value in zip(Verdicts._fields, found, strict=True)
        }
        names = [*self.classes, None]
        scores = Scores(
            **{
                name: kept[name]
                for name in ("score", "p_value", "is_ood", "confidence", "temperature")
            },
            path=images.paths,
            label=[names[index] for index in kept["label"]],
            error=[""] * len(kept["label"]),
            scores=dict(zip(self.scorers, kept["scores"].T, strict=True)),
        )
        return with_failures(
            scores, images.paths, ["" if ok else NOT_FINITE for ok in finite.tolist()]
        )

    @torch.no_grad()
    def verdicts(self, images: Embeddings) -> Verdicts:
        """`forward` on checked inputs, in bounded memory, with the result on the CPU."""
        require(self.widths, "This detector is not fitted yet: call `fit`.")
        empty = {name: torch.empty(0, width) for name, width in self.widths.items()}
        outputs = self._checked(images.outputs) if len(images) else empty
        device, parts = self.calibration.device, []
        with torch.autocast(device.type, enabled=False):
            for start in range(0, max(len(images), 1), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                parts.append(self({name: outputs[name][rows].to(device) for name in self.widths}))
        return Verdicts(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

    def p_values(self, scores: Tensor, scorer: int = 0) -> Tensor:
        """(1 + the number of calibration scores at least as high) / (n + 1); NaN if n is 0."""
        exact = torch.float32 if scores.device.type == "mps" else torch.float64
        if not self.calibration_size:
            return torch.full_like(scores, torch.nan, dtype=exact)
        higher = (self.calibration[scorer].to(scores.device) >= scores[:, None]).long().sum(1)
        return (1 + higher).to(exact) / (self.calibration_size + 1)

    def flags(self, p_values: Values, alpha: float | None = None) -> Values:
        return p_values <= (self.alpha if alpha is None else alpha) * _ROUNDING

    def threshold(self, alpha: float | None = None) -> float | None:
        """An image is flagged when its score is above this."""
        size = self.calibration_size
        rank = int(self.flags(np.arange(1, size + 1) / (size + 1), alpha).sum())
        return float(self.calibration[0, -rank]) if rank else None

    def shortfall(self) -> str | None:
        """Why nothing can be flagged, if so."""
        if self.threshold() is not None:
            return None
        have = self.calibration_size
        return (
            f"This probe has {f'{have} calibration images' if have else 'no threshold'}, and alpha "
            f"{self.alpha:g} needs {math.ceil(1 / self.alpha - 1 - 1e-9)} calibration images, so "
            "no image can be flagged. Scores still rank the pool. Fit on more images, or pass "
            "--calibration."
        )

    def targets_of(self, images: Embeddings, role: str, advice: str) -> Tensor:
        """Each image's index into the classes, or -1 without a label."""
        number = {name: index for index, name in enumerate(self.classes)}
        if number and (strangers := sorted(set(filter(None, images.labels)) - number.keys())):
            raise TauProbeError(
                f"The {role} data has classes that the probe does not know: {some(strangers)}. "
                + advice
            )
        return torch.tensor([number.get(label or "", -1) for label in images.labels])

    @property
    def calibration_size(self) -> int:
        return self.calibration.shape[1]

    @property
    def columns(self) -> dict[str, type]:
        """Those of `scores.csv`."""
        heated = any(scorer.floor is not None for scorer in self.scorers.values())
        return COLUMNS | dict.fromkeys([*self.scorers][1:] + ["temperature"] * heated, float)

    def _set_calibration(self, scores: Tensor, kind: str) -> None:
        self.calibration = scores.sort().values.contiguous()
        self.calibrated = kind if self.calibration_size else UNCALIBRATED

    def _checked(self, outputs: Outputs) -> Outputs:
        for name, width in self.widths.items():
            require(
                name in outputs,
                f"This probe also reads the backbone's {name}, so plain features are not enough. "
                "Pass Embeddings from probe.embed(images) or `embed --backbone PROBE`, or fit with "
                "--pooled-only.",
            )
            shape = list(outputs[name].shape)
            require(
                shape[1:] == [width], f"The probe takes {name} shaped [N, {width}], not {shape}."
            )
        return outputs

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Fitting runs on the CPU, and may be called from a service's no_grad or autocast block."""
        device = self.calibration.device
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            try:
                self.cpu()
                yield
            finally:
                self.to(device).eval()


def check_alpha(alpha: float) -> float:
    require(0 < alpha < 1, f"alpha must be between 0 and 1, not {alpha}.")
    return alpha


def _named(scorers: list[Scorer]) -> dict[str, Scorer]:
    named: dict[str, Scorer] = {}
    for scorer in scorers:
        name = kind = SCORERS.name_of(type(scorer))
        while name in named or name in Verdicts._fields or name in COLUMNS:
            name = f"{kind}-{int(name.removeprefix(kind).lstrip('-') or 1) + 1}"
        named[name] = scorer
    return named


def _prepared(name: str, scorer: Scorer, known: FittingSet) -> Scorer:
    require(
        known.classes >= scorer.min_classes,
        f"{name} needs at least {scorer.min_classes} labelled classes, and the data has "
        f"{known.classes}. Add class folders or labels, or use `auto`.",
    )
    return copy.deepcopy(scorer).prepared(known)
