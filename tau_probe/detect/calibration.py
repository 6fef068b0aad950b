"""The other half of a Detector, and the only place where a score becomes a decision."""

import math
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require
from tau_probe.core.fitted_module import FittedModule
from .conformal.classifier import (
    DEFAULT_COVERAGE,
    ConformalClassifier,
    fewest_to_hold,
    prediction_sets,
)
from .conformal.p_values import counts_by_class, p_values, p_values_by_class, p_values_within
from .diagnostics import (
    ClassesFlaggedTooOften,
    Diagnostic,
    EveryImageAbstains,
    FewDistinctImages,
    Lack,
    NewSourceNotCalibrated,
    TooFewCalibrationImages,
)
from .held_out import HeldOut, effective_count
from .model import ROWS_AT_ONCE, Model, Prediction

Kind = Literal["out-of-fold", "separate", "none"]
Values = TypeVar("Values", Tensor, np.ndarray, float)

_ROUNDING = 1 + 3e-7  # so that a p-value equal to alpha is flagged in float32 too
# A class is reported if it is flagged at over twice alpha, and chance would do that to any of the
# classes in under a tenth of fits.
_TOO_OFTEN = 2
_BY_CHANCE = 0.1


class Decisions(NamedTuple):
    p_value: Tensor
    is_ood: Tensor
    prediction_set: Tensor
    abstain: Tensor


class Calibration(FittedModule):
    """Held-out scores, and the rules that use them: `alpha`, `coverage` and `max_error`.

    Attributes:
        scores: [scorers, n], sorted: the scores of known images that were not fitted on.
        predicted: The predicted class behind each of `scores`, or -1.
        source_scores: [scorers, m]: those of the harder sources again, one source after another.
            An image is flagged only if it stands out from each of them too.
        source_sizes: How many of `source_scores` each harder source has.
        units: How many independent groups, clips and lone images are behind `scores`.
        effective_units: Their worth in units of one size, or a harder source's if that is less.
        lacks: Why there is no threshold, or no rate to promise with it, if that is known.
        flagged_by_class: How many of each class's calibration images it flags, and of how many.
        set_floors: [classes]: the least probability that puts a class in a prediction set.
        least_confidence: Below this, an image abstains.
    """

    scores: Tensor
    predicted: Tensor
    source_scores: Tensor
    set_floors: Tensor

    def __init__(self, model: Model, alpha: float, *, per_class: bool = False) -> None:
        super().__init__("scores", "predicted", "source_scores")
        self.scores = torch.empty(len(model.scorers), 0)
        self.source_sizes: list[int] = []
        self.units, self.effective_units = 0, 0.0
        self.lacks: Lack = ""
        self.classes = model.classes
        self.kind: Kind = "none"
        self.classifier = ConformalClassifier()
        self.flagged_by_class: dict[str, list[int]] = {}
        self.alpha, self.per_class = check_rate("alpha", alpha), per_class
        self.coverage: float | None = None
        self.max_error: float | None = None
        self.least_confidence = 0.0
        self.register_buffer("set_floors", torch.zeros(len(model.classes)), persistent=False)

    def fit(self, model: Model, held_out: HeldOut, kind: Kind) -> None:
        """On the CPU. Without labels, the sets and `abstain` stay as they were calibrated."""
        harder = torch.full_like(held_out.targets, -1)
        sources = held_out.harder_sources(self.images_needed)
        for number, source in enumerate(sources):
            harder[(held_out.sources == source) & held_out.in_shared_class()] = number

        predicted = torch.full_like(held_out.targets, -1)
        if held_out.logits.numel():
            predicted = held_out.logits.argmax(1)
        self.scores, order = held_out.scores.contiguous().sort()
        self.predicted = predicted[order]
        self.kind = kind if self.size else "none"

        parts = [held_out[harder == number] for number in range(len(sources))]
        self.source_scores = torch.cat([self.scores[:, :0], *(part.scores for part in parts)], 1)
        self.source_sizes = [len(part) for part in parts]
        self.units = len(held_out.units.unique())
        self.effective_units = min(effective_count(part.units) for part in (held_out, *parts))

        labelled = held_out.targets >= 0
        held_out, predicted, harder = held_out[labelled], predicted[labelled], harder[labelled]
        blocks = (each.split(ROWS_AT_ONCE) for each in (held_out.scores[0], predicted))
        p_value = torch.cat([self.p_values(*block) for block in zip(*blocks, strict=True)])
        self.flagged_by_class = counts_by_class(self.flags(p_value), held_out.targets, self.classes)
        if model.classifier is not None and len(self.classes) > 1 and labelled.any():
            probabilities = model.classifier.probabilities(held_out.logits.to(model.device)).cpu()
            self.classifier.fit(probabilities, held_out.targets, p_value, harder)
        self.set_rules()

    def set_rules(
        self,
        *,
        alpha: float | None = None,
        coverage: float | None = None,
        max_error: float | None = None,
    ) -> None:
        """A rule that is left out stays."""
        for name, value in {"alpha": alpha, "coverage": coverage, "max_error": max_error}.items():
            if value is not None:
                check_rate(name, value)
        if coverage is not None or max_error is not None:
            require(
                self.classifier.size,
                f"{argument('coverage')} and {argument('max_error')} need a probe that was "
                "calibrated on labelled images of two or more classes. Run `tau-probe calibrate "
                "DATA`, or fit again.",
            )
        self.alpha = alpha or self.alpha
        self.coverage = coverage or self.coverage
        self.max_error = max_error or self.max_error
        floors = self.classifier.set_floors(
            self.coverage or DEFAULT_COVERAGE, len(self.classes), per_class=self.per_class
        )
        self.set_floors = floors.to(self.scores.device)
        if self.max_error:
            familiar = ~self.flags(self.classifier.p_value)
            worth = self.units / max(self.size, 1)
            self.least_confidence = self.classifier.least_confidence(
                self.max_error, familiar, worth
            )

    def forward(self, found: Prediction) -> Decisions:
        p_value = self.p_values(found.scores[:, 0], found.label)
        is_ood = self.flags(p_value)
        abstain = is_ood | (found.confidence < self.least_confidence)
        return Decisions(p_value, is_ood, self.sets(found.probabilities, is_ood), abstain)

    def sets(self, probabilities: Tensor, is_ood: Tensor) -> Tensor:
        coverage = self.coverage or DEFAULT_COVERAGE
        return prediction_sets(probabilities, self.set_floors, is_ood, coverage)

    def p_values(self, scores: Tensor, predicted: Tensor, scorer: int = 0) -> Tensor:
        """The largest of the p-value among all the images, and those among each harder source."""
        known, needed = self.scores[scorer].to(scores.device), self.images_needed
        if self.per_class and self.classes and self.size:
            classes = self.predicted[scorer].to(scores.device)
            found = p_values_by_class(known, classes, scores, predicted, needed)
        else:
            found = p_values(known, scores)
        for source in self._sources(scorer):
            found = found.maximum(p_values_within(source.to(scores.device), scores, needed))
        return found

    def _sources(self, scorer: int) -> list[Tensor]:
        if not self.source_sizes:
            return []
        return list(self.source_scores[scorer].split(self.source_sizes))

    def flags(self, p_values: Values, alpha: float | None = None) -> Values:
        """`is_ood`, at the probe's alpha or at another."""
        return p_values <= (self.alpha if alpha is None else alpha) * _ROUNDING

    def threshold(self, alpha: float | None = None) -> float | None:
        """An image is flagged when its score is above this, unless classes have their own."""

        def rank(count: int) -> int:
            return int(self.flags(np.arange(1, count + 1) / (count + 1), alpha).sum())

        if not rank(self.size):
            return None
        samples = [self.scores[0], *self._sources(0)]
        return max(float(each.sort().values[-max(rank(len(each)), 1)]) for each in samples)

    def rate_interval(self) -> tuple[float, float] | None:
        """A 95% interval for the share of known images that this very probe flags, if any holds.

        Above the k-th highest of n independent scores lies a share that follows Beta(k, n + 1 - k).
        Dependent images count as their units, as if all of one were flagged together.
        """
        if not self.can_flag or self.rate_diagnostics():
            return None
        from scipy.special import betaincinv

        size = min([self.size, *self.source_sizes])
        rate = math.floor(self.alpha * _ROUNDING * (size + 1)) / (size + 1)
        slots = self.effective_units + 1
        low, high = betaincinv(rate * slots, (1 - rate) * slots, [0.025, 0.975]).tolist()
        # The easier sources are flagged less, by an amount that is not known.
        return 0.0 if self.source_sizes else low, high

    def thresholds(self, predicted: Tensor) -> Tensor:
        """The highest score that each image could have and not be flagged; NaN if there is none."""
        found = torch.full((len(predicted),), torch.nan)
        if self.can_flag:
            known = self.scores[0].cpu()
            for label in predicted.unique():
                flagged = self.flags(self.p_values(known, label.expand(len(known))))
                found[predicted == label] = known[~flagged].max()
        return found

    @property
    def size(self) -> int:
        return self.scores.shape[1]

    @property
    def images_needed(self) -> int:
        """With fewer, even the smallest p-value, 1 / (n + 1), is above alpha."""
        return math.ceil(1 / self.alpha - 1 - 1e-9)

    @property
    def can_flag(self) -> bool:
        return self.size >= self.images_needed

    def flag_diagnostics(self) -> list[Diagnostic]:
        if self.can_flag:
            return []
        return [TooFewCalibrationImages(self.size, self.images_needed, self.alpha, self.lacks)]

    def rate_diagnostics(self) -> list[Diagnostic]:
        """Why it flags, but at no known rate."""
        if self.lacks == "scenes":
            return [FewDistinctImages(self.size), *self.source_diagnostics()]
        return self.source_diagnostics()

    def source_diagnostics(self) -> list[Diagnostic]:
        fewest = min(self.source_sizes, default=self.images_needed)
        if not self.can_flag or fewest >= self.images_needed:
            return []
        return [NewSourceNotCalibrated(fewest, self.images_needed, self.alpha)]

    def abstain_diagnostics(self) -> list[Diagnostic]:
        if not self.max_error or self.least_confidence <= 1:
            return []
        needed = fewest_to_hold(self.max_error)
        fewest = min([self.classifier.size, self.units, *self.source_sizes])
        return [EveryImageAbstains(fewest, needed, self.max_error)]

    def class_diagnostics(self) -> list[Diagnostic]:
        often = {
            name: [count, total]
            for name, (count, total) in self.flagged_by_class.items()
            if count > _TOO_OFTEN * self.alpha * total
        }
        if self.per_class or not often:
            return []
        from scipy.special import bdtrc  # the binomial's upper tail

        limit = _BY_CHANCE / len(self.flagged_by_class)
        unlikely = {
            name: [count, total]
            for name, (count, total) in often.items()
            if bdtrc(count - 1, total, self.alpha) < limit
        }
        return [ClassesFlaggedTooOften(unlikely)] if unlikely else []


def check_rate(name: str, value: float) -> float:
    require(0 < value < 1, f"{argument(name)} must be between 0 and 1, not {value}.")
    return value
