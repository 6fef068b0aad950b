"""When one probe may replace another: what is refused, and what keeps the earlier probe."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError, some
from tau_probe.detect.fitted_images import FittedImages
from tau_probe.detect.model import FitSummary

SCAL = "scal"  # the training key of every round of a run, as each replaces the one before
_CLASSES_NAMED = 10


@dataclass(frozen=True)
class Learned:
    """A probe's classes, and its images by identity."""

    classes: list[str]
    fitted: set[str]  # in its last fit
    calibration: set[str]
    kept: set[str]  # with their features, so that `update` can refit on them
    recognised: set[str]  # in its last fit or an earlier one
    is_sample: bool  # whether it was fitted on more images than it keeps

    @classmethod
    def of(cls, classes: list[str], images: FittedImages, summary: FitSummary) -> "Learned":
        recognised, sample = images.identities(), set(images.sample.identities())
        calibration = set(images.calibration.identities())
        kept = sample | calibration
        count = summary.images + summary.left_out.get(JUNK, 0)
        # `update` carries every digest forward, even of an image that it could not refit on.
        fitted = sample if len(recognised) > count else recognised | sample
        is_sample = len(sample) < count and not recognised <= kept
        return cls(classes, fitted, calibration, kept, recognised, is_sample)

    @property
    def images(self) -> set[str]:
        return self.fitted | self.calibration


@dataclass(frozen=True)
class Weights:
    """Which weights a probe uses."""

    spec: BackboneSpec | None = None
    bundle: str | None = None  # the hash of their files, if the probe stores them
    training: str | None = None  # the key of the training that made them, if known

    def are_in(self, other: "Weights") -> bool:
        if self.head not in (None, other.head):
            return False
        # At another image size, the same files can load as other values.
        if self.bundle and self.bundle == other.bundle:
            return True
        return bool(self.spec and other.spec and self.spec.weights == other.spec.weights)

    def same_training(self, other: "Weights") -> bool:
        if other.training == SCAL:  # The probes of older runs record no key.
            return self.training in (SCAL, None)
        return other.training is not None and self.training == other.training

    @property
    def trained(self) -> bool:
        """Whether they were trained here. Every probe that uses such weights stores them."""
        return bool(self.spec and self.spec.was_trained_here)

    @property
    def head(self) -> str | None:
        return self.spec.head_weights if self.spec else None

    @property
    def cannot_be_downloaded(self) -> bool:
        return bool(self.spec and (self.spec.checkpoint or "local-dir:" in self.spec.name))


def check_weights(folder: Path, old: Weights, new: Weights) -> None:
    if not old.trained or old.same_training(new):
        return
    if not (new.trained and old.are_in(new)):
        raise TauProbeError(
            f"The probe at {folder} holds trained weights, which this would replace, so it is "
            f"kept. Choose another {argument('out')}, or delete that folder first."
        )


def check_not_forgotten(folder: Path, old: Learned, new: Learned | None = None) -> None:
    """Refuse an update of a probe that keeps only a sample. With no `new`, one is about to run."""
    if old.is_sample and (new is None or (old.fitted - new.images) & new.recognised):
        raise TauProbeError(
            f"The probe at {folder} keeps the features of {len(old.kept):,} of its "
            f"{len(old.recognised | old.kept):,} images, and an update forgets the others, so it "
            f"is kept. Write the update to another {argument('out')}, or fit again on all the "
            "images."
        )


def losses(old: Learned, new: Learned, old_weights: Weights, new_weights: Weights) -> list[str]:
    """What only the old probe has, in words."""
    found = []
    if fitted := old.fitted - new.images:
        found.append(f"{len(fitted):,} of the {len(old.fitted):,} fitted images")
    if calibration := old.calibration - old.fitted - new.images:
        found.append(f"{len(calibration):,} of the {len(old.calibration):,} calibration images")
    if classes := sorted(set(old.classes) - set(new.classes)):
        noun = "class" if len(classes) == 1 else "classes"
        found.append(f"the {noun} {some(classes, _CLASSES_NAMED)}")
    bundled_own = old_weights.bundle and old_weights.cannot_be_downloaded
    if bundled_own and not old_weights.are_in(new_weights):
        found.append("the bundled weights")
    return found


def kept_notice(folder: Path, kept: Path, lost: list[str]) -> str:
    earlier, out = shlex.quote(str(kept)), shlex.quote(str(folder))
    return (
        f"The earlier probe is kept as {kept}, because the new one at {folder} lacks "
        f"{' and '.join(lost)}. To add to the earlier one instead, run "
        f"`tau-probe update DATA --probe {earlier} --out {out}`."
    )
