"""The Detector: the one place where a score becomes a p-value and a flag."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tau_probe.core.devices import on_device
from tau_probe.core.embeddings import Embeddings, Features, Labels, Outputs, as_embeddings
from tau_probe.core.errors import TauProbeError, require, some, warn
from tau_probe.core.patches import NEEDS_IMAGES, PATCHES, joined
from .classifier import AnyClassifier, with_logits
from .conformal.classifier import DEFAULT_COVERAGE, Answers, fewest_to_hold
from .conformal.p_values import counts_by_class, p_values, p_values_by_class
from .diagnostics import warn_of_fit, warn_of_folds
from .fitted_images import FittedImages, calibration_images, room_for, sort_images
from .junk import JunkLikeness
from .model import FittedParts, fit_everything
from .scorers import SCORERS, Scorer, ScorerChoice
from .scorers.base import FittedModule
from .scores import COLUMNS, Scores, Verdicts, as_scores

OUT_OF_FOLD, SEPARATE, UNCALIBRATED = "out-of-fold", "separate", "none"
_ROWS_AT_ONCE = 1024  # bounds the [rows, bank] matrices
_ROUNDING = 1 + 3e-7  # so that a p-value equal to alpha is flagged in float32 too

ClassifierChoice = Literal["linear", "model"]
Values = TypeVar("Values", Tensor, np.ndarray)


class Detector(FittedModule):
    """Embeddings to `Scores`: scorers, a classifier, and the calibration that flags an image.

    It is an `nn.Module`. Calling it gives tensors, and is what `export` traces. Fitting and
    scoring follow `.to(device)`.

    Args:
        scorers: Names such as `"knn:k=5,fre"`, or `Scorer` instances, which are copied. The first
            gives `score`, `p_value` and `is_ood`.
        alpha: The share of known images to flag.
        classifier: `linear` fits one. `model` keeps the backbone's own, from the `logits` extra.
        classes: The model's class names in its order. Without them, they are matched from labels.
        per_class: Hold `alpha` and `coverage` within each class.
        keep_strays: Fit on images that seem to belong to no class too.
        seed: The source of every random choice in `fit`.

    Attributes:
        scorers: The scorers by name. A second of one kind is named as in `knn-2`.
        classes: The class names, in the order of `probabilities`.

    Examples:
        >>> detector = Detector(["auto", scorers.KNN(k=5)], alpha=0.05).fit(features, labels)
        >>> result = detector.score(novel)
        >>> bool(result.is_ood.all()), list(result.scores)
        (True, ['auto', 'knn'])
    """

    calibration: Tensor  # [scorers, n]: the sorted scores of known images that were not fitted on
    held_out: Tensor  # the first scorer's, chosen images included: a rough guide for selection
    calibration_classes: Tensor  # the predicted class behind each of `calibration`
    set_floors: Tensor

    def __init__(
        self,
        scorers: ScorerChoice | Mapping[str, Scorer] = "auto",
        alpha: float = 0.05,
        *,
        classifier: ClassifierChoice = "linear",
        classes: Sequence[str] | None = None,
        per_class: bool = False,
        keep_strays: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__("calibration", "held_out", "calibration_classes")
        require(classifier in ("linear", "model"), "The classifier must be `linear` or `model`.")
        require(classes is None or classifier == "model", "`classes` name a model's own outputs.")
        self.alpha, self.seed, self.own_head = check_alpha(alpha), seed, classifier == "model"
        self.per_class, self.keep_strays = per_class, keep_strays
        self._unfitted = scorers if isinstance(scorers, Mapping) else _named(scorers)
        listed = map(str.strip, classes.split(",")) if isinstance(classes, str) else classes
        self.model_classes: Sequence[str] | None = None if listed is None else [*map(str, listed)]
        self.scorers: Any = nn.ModuleDict(copy.deepcopy(self._unfitted))
        self.classifier: AnyClassifier | None = None
        self.junk: JunkLikeness | None = None
        self.classes: list[str] = []
        self.widths: dict[str, int] = {}  # of the backbone outputs that scoring reads
        self.calibration, self.calibrated = torch.empty(len(self.scorers), 0), UNCALIBRATED
        self.answers, self.fitted_images = Answers(), FittedImages()
        self.details: dict[str, Any] = {}  # JSON, for people to read
        self.coverage: float | None = None
        self.max_error: float | None = None
        self.least_confidence = 0.0
        self.register_buffer("set_floors", torch.empty(0), persistent=False)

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
        with self._fitting() as device:
            fit = partial(
                fit_everything,
                self._unfitted,
                sort_images(as_embeddings(features, labels), self.seed),
                own_head=self.own_head,
                names=self.model_classes,
                keep_strays=self.keep_strays,
                trained_on=trained_on,
            )
            parts = on_device(lambda place: fit(device=place), device, self._unfitted.values())
            self._adopt(parts, trained_on)
        warn_of_fit(parts)
        if calibration is not None:
            return self.calibrate(calibration)
        if not trained_on:
            flagged, short = self.details["flagged_by_class"], bool(self.shortfall())
            warn_of_folds(parts, flagged, self.alpha, short=short, per_class=self.per_class)
        return self._settled()

    def calibrate(self, features: Features, labels: Labels | None = None) -> Self:
        """Set the thresholds on known images that were not fitted on. Nothing is refitted.

        Args:
            features: An array or tensor [N, D], or `Embeddings`, which may carry the labels.
            labels: N labels. With them, `confidence`, the sets and `abstain` are calibrated too.

        Returns:
            The detector.

        Examples:
            >>> detector = Detector().fit(features[::2], labels[::2])
            >>> detector.calibrate(features[1::2], labels[1::2]).calibrated
            'separate'
        """
        images = calibration_images(as_embeddings(features, labels), self.fitted_images)
        targets = self.targets_of(images, "calibration", "It must hold known images only.")
        with self._fitting() as device:
            scores = on_device(
                lambda place: self.to(place).verdicts(images), device, self.scorers.values()
            ).scores.T
            self.cpu()
            batch = with_logits(self.classifier, images.outputs)
            self._calibrate(
                scores, batch.class_logits if self.classifier else None, targets, SEPARATE
            )
            self.held_out = self.calibration[0].clone()
            kept = torch.linspace(0, len(images) - 1, min(len(images), room_for(images))).long()
            self.fitted_images = replace(self.fitted_images, calibration=images[kept].pooled())
        return self._settled()

    def update(self, features: Features, labels: Labels | None = None) -> Self:
        """Fit again on the images that the detector keeps and on these, whose labels win.

        Args:
            features: An array or tensor [N, D], or `Embeddings`, which may carry the labels.
            labels: N labels, of known classes, new classes or `_junk`.

        Returns:
            The detector.

        Examples:
            >>> Detector().fit(features, labels).update(novel, ["new"] * len(novel)).classes
            ['c0', 'c1', 'c2', 'new']
        """
        new, earlier = as_embeddings(features, labels), self.fitted_images
        self._checked(new.outputs)
        images, withheld = earlier.joined_by(new, list(self.widths))
        # On a copy, so that a refusal half way leaves this detector whole.
        fresh = copy.deepcopy(self)
        fresh.model_classes = self.classes if self.own_head else None
        fresh.fit(images, calibration=withheld, trained_on="training" in self.details)
        fresh.details = self.details | fresh.details
        digests = torch.cat([earlier.digests, fresh.fitted_images.digests]).unique(dim=0)
        fresh.fitted_images = replace(fresh.fitted_images, digests=digests)
        self.__dict__ = fresh.__dict__
        return self

    def decide(
        self,
        *,
        alpha: float | None = None,
        coverage: float | None = None,
        max_error: float | None = None,
    ) -> Self:
        """Change the rules that turn scores into decisions. One that is left out stays.

        Args:
            alpha: The share of known images to flag.
            coverage: How often `prediction_set` holds the true class; 0.9 until it is set.
            max_error: The error rate to hold among the images that do not `abstain`.

        Returns:
            The detector.

        Examples:
            >>> detector = Detector().fit(features, labels).decide(coverage=0.95, max_error=0.1)
            >>> bool(detector.score(novel).abstain.all())
            True
        """
        for name, value in {"alpha": alpha, "coverage": coverage, "max_error": max_error}.items():
            require(value is None or 0 < value < 1, f"{name} must be between 0 and 1, not {value}.")
        require(
            (coverage, max_error) == (None, None) or len(self.answers.targets),
            "--coverage and --max-error need a probe that was calibrated on labelled images of two "
            "or more classes. Run `tau-probe calibrate DATA`, or fit again.",
        )
        self.alpha, self.coverage = alpha or self.alpha, coverage or self.coverage
        self.max_error, self.least_confidence = max_error or self.max_error, 0.0
        level, count = self.coverage or DEFAULT_COVERAGE, len(self.classes)
        floors = self.answers.set_floors(level, count, per_class=self.per_class)
        self.set_floors = floors.to(self.device)
        if self.max_error:
            familiar = ~self.flags(self.answers.p_value)
            self.least_confidence = self.answers.least_confidence(self.max_error, familiar)
            if self.least_confidence > 1:
                warn(
                    f"Every image abstains: {len(familiar):,} labelled calibration images cannot "
                    f"show an error of at most {self.max_error:g} at any confidence. That takes "
                    f"{fewest_to_hold(self.max_error):,} right in a row. Calibrate on more."
                )
        return self

    def forward(self, outputs: Tensor | Outputs) -> Verdicts:
        """Features [N, D], or the backbone's outputs by name, to tensors. Nothing is checked."""
        named = outputs if isinstance(outputs, Mapping) else {"features": outputs}
        batch = with_logits(self.classifier, named)
        first, *others = self.scorers.values()
        located, maps = first.locate(batch)
        each = [located, *(scorer(batch) for scorer in others)]
        score = each[0] if self.junk is None else each[0].maximum(self.junk(batch))
        scores = torch.stack([score, *each[1:]], dim=1)
        label = torch.full_like(score, -1, dtype=torch.long)
        confidence = temperature = torch.full_like(score, torch.nan)
        probabilities = scores[:, :0]
        if self.classifier is not None:
            probabilities = self.classifier.probabilities(batch.class_logits)
            label, confidence = batch.class_logits.argmax(1), probabilities.amax(1)
        for scorer, minus_u in reversed(list(zip(self.scorers.values(), each, strict=True))):
            if scorer.floor is not None:
                temperature = scorer.floor * (1 + minus_u.clamp(max=80).exp())  # floor / sigmoid(u)
        p_value = self.p_values(score, label)
        is_ood = self.flags(p_value)
        in_set, abstain = (
            probabilities >= self.set_floors,
            is_ood | (confidence < self.least_confidence),
        )
        return Verdicts(
            score,
            p_value,
            is_ood,
            label,
            confidence,
            temperature,
            scores,
            probabilities,
            in_set,
            abstain,
            maps,
        )

    def score(self, features: Features) -> Scores:
        """Score an array or tensor [N, D], or `Embeddings`. A row with a NaN gets an `error`."""
        images = as_embeddings(features)
        found = self.verdicts(images)
        thresholds = self.map_thresholds(found.label) if self.locates else None
        return as_scores(found, images, list(self.scorers), self.classes, thresholds)

    @torch.no_grad()
    def verdicts(self, images: Embeddings) -> Verdicts:
        """`forward` on checked inputs, in bounded memory, with the result on the CPU."""
        given = images.outputs
        if not len(images):
            given = {name: torch.empty(0, width) for name, width in self.widths.items()}
        outputs, device, parts = self._checked(given), self.device, []
        with torch.autocast(device.type, enabled=False):
            for start in range(0, max(len(images), 1), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                parts.append(self({name: outputs[name][rows].to(device) for name in self.widths}))
        columns = parts[0] if len(parts) == 1 else map(joined, zip(*parts, strict=True))
        return Verdicts(*(column.cpu() for column in columns))

    def p_values(self, scores: Tensor, label: Tensor, scorer: int = 0) -> Tensor:
        calibration = self.calibration[scorer].to(scores.device)
        if not (self.per_class and self.classes and self.calibration_size):
            return p_values(calibration, scores)
        classes = self.calibration_classes[scorer].to(scores.device)
        return p_values_by_class(calibration, classes, scores, label, _images_needed(self.alpha))

    def flags(self, p_values: Values, alpha: float | None = None) -> Values:
        return p_values <= (self.alpha if alpha is None else alpha) * _ROUNDING

    def threshold(self, alpha: float | None = None) -> float | None:
        """An image is flagged when its score is above this, unless classes have their own."""
        size = self.calibration_size
        rank = int(self.flags(np.arange(1, size + 1) / (size + 1), alpha).sum())
        return float(self.calibration[0, -rank]) if rank else None

    def map_thresholds(self, label: Tensor) -> Tensor:
        """The highest score that each image could have and not be flagged; NaN without maps."""
        found, known = torch.full((len(label),), torch.nan), self.calibration[0].cpu()
        for each in label.unique() if self.locates and not self.shortfall() else ():
            flagged = self.flags(self.p_values(known, each.expand(len(known))))
            found[label == each] = known[~flagged].max()
        return found

    @property
    def locates(self) -> bool:
        """Whether its scores come with maps."""
        return next(iter(self.scorers.values())).locates

    def shortfall(self) -> str | None:
        """Why nothing can be flagged, if so."""
        if self.calibration_size >= _images_needed(self.alpha):
            return None
        have = self.calibration_size
        return (
            f"This probe has {f'{have} calibration images' if have else 'no threshold'}, and alpha "
            f"{self.alpha:g} needs {_images_needed(self.alpha)} calibration images, so "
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
    def device(self) -> torch.device:
        return self.calibration.device

    @property
    def calibration_size(self) -> int:
        return self.calibration.shape[1]

    def _adopt(self, parts: FittedParts, trained_on: bool) -> None:
        data, found = parts.data, parts.out_of_fold
        self.classes, self.fitted_images = parts.classes, data.fitted_images
        self.scorers, self.classifier = nn.ModuleDict(parts.scorers), parts.classifier
        self.junk, self.answers = parts.junk, Answers()
        self.set_floors = torch.zeros(len(self.classes))
        self.widths = {name: data.known[name].shape[-1] for name in parts.inputs}
        strays = [data.images.name(row) for row in parts.strays.nonzero()[:, 0].tolist()]
        self.details = data.summary() | {"direction": found.directions, "seed": self.seed}
        self.details["strays"] = strays
        scores, targets = found.scores.clone(), parts.targets[found.rows]
        if found.junk is not None:
            scores[0] = scores[0].maximum(found.junk)
        usable = ~parts.strays[found.rows] & (not trained_on)
        self.held_out = found.scores[0, usable].sort().values
        logits = None if found.logits is None else found.logits[usable]
        self._calibrate(
            scores[:, usable], logits, targets[usable], OUT_OF_FOLD, data.fair[found.rows][usable]
        )

    def _calibrate(
        self,
        scores: Tensor,
        logits: Tensor | None,
        targets: Tensor,
        kind: str,
        fair: Tensor | None = None,
    ) -> None:
        """Every labelled held-out image sets the temperature, and `fair` ones set the rest."""
        fair = torch.ones_like(targets, dtype=torch.bool) if fair is None else fair
        predicted = torch.full_like(targets, -1) if logits is None else logits.argmax(1)
        self.calibration, order = scores[:, fair].contiguous().sort()
        self.calibration_classes = predicted[fair][order]
        self.calibrated = kind if self.calibration_size else UNCALIBRATED
        parts = zip(scores[0].split(_ROWS_AT_ONCE), predicted.split(_ROWS_AT_ONCE), strict=True)
        p_value, rows = torch.cat([self.p_values(*part) for part in parts]), fair & (targets >= 0)
        self.details["flagged_by_class"] = counts_by_class(
            self.flags(p_value[rows]), targets[rows], self.classes
        )
        if (
            self.classifier
            and logits is not None
            and len(self.classes) > 1
            and (targets >= 0).any()
        ):
            self.classifier.calibrate(logits[targets >= 0], targets[targets >= 0])
            self.answers.record(
                self.classifier.probabilities(logits[rows]), targets[rows], p_value[rows]
            )

    def _settled(self) -> Self:
        if shortfall := self.shortfall():
            warn(shortfall)
        return self.decide()

    def _checked(self, outputs: Outputs) -> Outputs:
        require(self.widths, "This detector is not fitted yet: call `fit`.")
        require(PATCHES in outputs or PATCHES not in self.widths, NEEDS_IMAGES)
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
    def _fitting(self) -> Iterator[torch.device]:
        """Keeps its state on the CPU meanwhile, and undoes a service's no_grad or autocast."""
        device = self.device
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            try:
                self.cpu()
                yield device
            finally:
                self.to(device).eval()


def check_alpha(alpha: float) -> float:
    require(0 < alpha < 1, f"alpha must be between 0 and 1, not {alpha}.")
    return alpha


def _images_needed(alpha: float) -> int:
    return math.ceil(1 / alpha - 1 - 1e-9)


def _named(scorers: ScorerChoice) -> dict[str, Scorer]:
    named: dict[str, Scorer] = {}
    for scorer in SCORERS.build_all(scorers):
        name = kind = SCORERS.name_of(type(scorer))
        while name in named or name in Verdicts._fields or name in COLUMNS:
            name = f"{kind}-{int(name.removeprefix(kind).lstrip('-') or 1) + 1}"
        named[name] = scorer
    return named
