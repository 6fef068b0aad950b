"""Which separate images may set a probe's thresholds."""

import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require
from .calibration import Calibration
from .clips import MIN_UNITS
from .diagnostics import Diagnostic, SelectedImagesLeftOut
from .held_out import HeldOut
from .leaks import UnusableImagesError, without_leaks
from .model import Model
from .pool_tally import PoolTally
from .row_checks import check_finite, distinct_rows
from .splits import randomly_sampled


def usable_images(model: Model, images: Embeddings) -> tuple[Embeddings, list[Diagnostic]]:
    """One copy of each, with no junk, no strategy's pick and nothing that leaks from the fit."""
    check_finite(images)
    images = images[[row for row in distinct_rows(images.rows) if images.labels[row] != JUNK]]
    require(len(images), "The calibration data holds no images.")
    images, diagnostics = without_leaks(model.fitted_images, images, "calibration")
    is_random = randomly_sampled(images.picked)
    require(
        is_random.any(),
        "A strategy chose every calibration image, and its picks are unusual. Draw some with "
        "`tau-probe select POOL --budget 50 --strategy random`.",
    )
    if not is_random.all():
        diagnostics.append(SelectedImagesLeftOut(int((~is_random).sum())))
    return images[is_random], diagnostics


def check_can_calibrate(current: Calibration, held_out: HeldOut, predicted: Tensor) -> None:
    """Refuse images that would give a threshold which does not hold, or which catches nothing."""
    units = len(held_out.units.unique())
    if units < min(MIN_UNITS, len(held_out)):
        raise UnusableImagesError(
            f"The {len(held_out):,} calibration images come from fewer than {MIN_UNITS} clips or "
            "groups, which cannot show how a new one differs. Add others."
        )
    # A label vouches for an image. Traffic that nobody has looked at may hold new classes.
    unvouched = held_out.targets < 0
    tally = PoolTally(current)
    tally.add(current.p_values(held_out.scores[0, unvouched], predicted[unvouched]).numpy())
    if tally.is_largely_unfamiliar():
        raise UnusableImagesError(
            f"The probe flags {tally.flagged():,} of these {int(unvouched.sum()):,} unlabelled "
            "calibration images, so they may hold unfamiliar ones, which it would then pass. If "
            "all of them belong, fit on them too, or add them with `tau-probe update DATA`. "
            "Otherwise label some: `tau-probe select POOL --budget 60`, `labels` and `update`."
        )


def with_later_images(separate: HeldOut, out_of_fold: HeldOut, current: Calibration) -> HeldOut:
    """Add what `separate` cannot speak for: a harder source, or a class that `update` brought."""
    later = out_of_fold[out_of_fold.sources > 0]
    if not len(later):
        return separate
    both = separate.joined_by(later)
    wanted = torch.tensor([0, *both.harder_sources(current.images_needed)])
    return both[torch.isin(both.sources, wanted) | ~both.in_shared_class()]
