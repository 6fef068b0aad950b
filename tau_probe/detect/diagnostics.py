"""Ways in which a fit is weaker than its user may assume.

Fitting returns these as values. Only the public methods turn them into warnings, so a job that
needs a model and no threshold has nothing to silence.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tau_probe.core.arguments import argument
from tau_probe.core.errors import some, warn

# What a probe's images lack, to show a rate: independent units, other scenes, randomly sampled
# images, or images that the backbone never trained on. Probes store these words.
Lack = Literal["", "units", "scenes", "random", "separate"]


class Diagnostic:
    """A finding with its figures as fields. `str` gives the cause and the remedy."""


def warn_of(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        warn(str(diagnostic))


@dataclass(frozen=True)
class UnansweredPicksLeftOut(Diagnostic):
    images: int

    def __str__(self) -> str:
        return f"{self.images:,} picked or reviewed images have no label, and are left out."


@dataclass(frozen=True)
class StraysLeftOut(Diagnostic):
    paths: list[str]

    def __str__(self) -> str:
        keep = argument("keep_strays", True)
        if len(self.paths) == 1:
            return (
                "1 image looks like a stray, and is left out of the fit so that others like it get "
                f"flagged: {self.paths[0]}. If it belongs, pass {keep}."
            )
        return (
            f"{len(self.paths):,} images look like strays, and are left out of the fit so that "
            f"others like them get flagged: {some(self.paths, 5)}. `tau-probe info --json` lists "
            f"them all. If they belong, pass {keep}."
        )


@dataclass(frozen=True)
class FewDistinctImages(Diagnostic):
    images: int

    def __str__(self) -> str:
        return (
            f"Most of these {self.images:,} images are near-duplicates of just a few "
            "pictures, so anything unlike those will be flagged, and no rate is promised. If "
            "other scenes are normal too, add them with `tau-probe update DATA`."
        )


@dataclass(frozen=True)
class RepeatsLeftOut(Diagnostic):
    role: str
    relation: str  # to the fitted images, as in "are near-duplicates of"
    paths: list[str]

    def cause(self) -> str:
        return (
            f"{len(self.paths):,} of the {self.role} images {self.relation}, which would flatter "
            f"the probe: {some(self.paths)}."
        )

    def __str__(self) -> str:
        return f"{self.cause()} They are left out."


@dataclass(frozen=True)
class DoubtfulClassOrder(Diagnostic):
    accuracy: dict[str, float]  # of the classes that the model gets mostly wrong
    order: list[str]

    def __str__(self) -> str:
        poor = [f"{name} ({share:.0%})" for name, share in self.accuracy.items()]
        return (
            f"The model gets few images right in {some(poor)}, so the class order may be wrong: "
            f"{some(self.order, 20)}. Check it, and give it with {argument('classes')}."
        )


@dataclass(frozen=True)
class UnreliableScorer(Diagnostic):
    name: str
    auroc: float  # of scrambled images against real ones

    def __str__(self) -> str:
        return (
            f"{self.name} is unreliable on this data: it ranks scrambled images above real ones "
            f"only {self.auroc:.0%} of the time. Prefer `auto`, or check it with `tau-probe eval`."
        )


@dataclass(frozen=True)
class TooFewCalibrationImages(Diagnostic):
    images: int
    needed: int
    alpha: float
    lacks: Lack = ""

    def __str__(self) -> str:
        has = f"{self.images} calibration images" if self.images else "no threshold"
        return (
            f"This probe has {has}, and alpha {self.alpha:g} needs {self.needed} calibration "
            f"images, so no image can be flagged. Scores still rank the pool. {self._remedy()}"
        )

    def _remedy(self) -> str:
        if self.lacks == "units":
            return (
                "Its images are consecutive frames of too few clips, or come from too few groups, "
                "to show how a new one differs. Add three or more clips from other times, or "
                "other groups, and fit again or run `tau-probe update DATA`."
            )
        if self.lacks == "separate":
            return (
                "Its backbone may have trained on the fitted images, and so finds them more "
                "familiar than any new one. Run `tau-probe calibrate DATA` on images that it "
                "never saw. If it saw none of these, fit with "
                f"{argument('trained_on', False, flag='--not-trained-on')}."
            )
        if self.lacks == "random":
            more = label_more(self.needed - self.images)
            return f"Images that a strategy chose cannot calibrate. {more}"
        return f"Fit on more images, or pass {argument('calibration')}."


@dataclass(frozen=True)
class NewSourceNotCalibrated(Diagnostic):
    images: int
    needed: int
    alpha: float

    def __str__(self) -> str:
        return (
            "Some images that were added look less familiar than the others, as a new camera's "
            f"do. Alpha {self.alpha:g} needs {self.needed} of them that were drawn at random, and "
            f"there are {self.images}, so no rate is promised for their like. "
            + label_more(self.needed - self.images)
        )


def label_more(count: int) -> str:
    return (
        f"Label {count} more: `tau-probe select POOL --budget {count} --strategy random`, then "
        "`labels` and `update`."
    )


@dataclass(frozen=True)
class SelectedImagesLeftOut(Diagnostic):
    images: int

    def __str__(self) -> str:
        return (
            f"{self.images} calibration images were chosen by a strategy and not at random, so "
            "they are left out."
        )


@dataclass(frozen=True)
class ClassesNotHeldOut(Diagnostic):
    classes: list[str]

    def __str__(self) -> str:
        return (
            "A class with one image, scene or group cannot be calibrated, so no rate is promised "
            f"for {some(self.classes)}. Add others with `tau-probe update DATA`."
        )


@dataclass(frozen=True)
class ClassesFlaggedTooOften(Diagnostic):
    counts: dict[str, list[int]]  # how many are flagged, and of how many

    def __str__(self) -> str:
        each = [f"{name} ({count} of {total})" for name, (count, total) in self.counts.items()]
        return (
            f"The threshold flags some classes far more often than alpha: {some(each)}. Add "
            f"images of them, or pass {argument('per_class', True)}."
        )


@dataclass(frozen=True)
class EveryImageAbstains(Diagnostic):
    images: int
    needed: int
    max_error: float

    def __str__(self) -> str:
        return (
            f"Every image abstains: {self.images:,} independent labelled images cannot show an "
            f"error of at most {self.max_error:g} at any confidence. That takes {self.needed:,} "
            "right in a row. Calibrate on more."
        )


@dataclass(frozen=True)
class RefittedOnSample(Diagnostic):
    kept: int
    fitted: int

    def __str__(self) -> str:
        return (
            f"The probe keeps {self.kept:,} of its {self.fitted:,} images, and is refitted on "
            "those. Fit again if you still have them all."
        )
