"""Warnings that a fit is weaker than its user may assume."""

from tau_probe.core.errors import some, warn
from .cross_fitting import OutOfFold
from .fitted_images import SortedImages

_RELIABLE_DIRECTION = 0.7


def warn_of_fit(
    data: SortedImages, found: OutOfFold, *, own_folds: bool, shortfall: str | None
) -> None:
    if own_folds and shortfall and not data.fair.all():
        warn(
            f"{int((~data.fair).sum())} images were chosen by a selection strategy, so they cannot "
            "calibrate the threshold. Label some random picks too: `select --random-share 0.2`."
        )
    counts = data.summary()["class_counts"]
    if own_folds and (lone := [name for name, count in counts.items() if count == 1]):
        warn(
            f"A class with one image cannot be calibrated, so more of its images may be flagged "
            f"than alpha says: {some(lone)}."
        )
    if shortfall:
        warn(shortfall)
    for name, auroc in found.directions.items():
        if auroc < _RELIABLE_DIRECTION:
            warn(
                f"{name} is unreliable on this data: it ranks scrambled images above real ones "
                f"only {auroc:.0%} of the time. Prefer `auto`, or check it with `eval`."
            )
