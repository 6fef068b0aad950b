"""Warnings that a fit is weaker than its user may assume."""

from tau_probe.core.errors import some, warn
from .model import FittedParts

_RELIABLE_DIRECTION = 0.7
_MANY_COPIES = 0.2


def warn_of_fit(parts: FittedParts) -> None:
    data = parts.data
    if strays := [data.images.name(row) for row in parts.strays.nonzero()[:, 0].tolist()]:
        warn(
            f"{len(strays):,} images look like strays, and are left out of the fit so that others "
            f"like them get flagged: {some(strays, 5)}. `info --json` lists them all. If they "
            "belong, pass --keep-strays."
        )
    for name, auroc in parts.out_of_fold.directions.items():
        if auroc < _RELIABLE_DIRECTION:
            warn(
                f"{name} is unreliable on this data: it ranks scrambled images above real ones "
                f"only {auroc:.0%} of the time. Prefer `auto`, or check it with `eval`."
            )


def warn_of_folds(
    parts: FittedParts, flagged: dict[str, list[int]], alpha: float, *, short: bool, per_class: bool
) -> None:
    """For a threshold that was set out of fold. `flagged` gives a count and a total by class."""
    data, distinct = parts.data, int(parts.distinct.sum())
    if short and not data.fair.all():
        warn(
            f"{int((~data.fair).sum())} images were chosen by a selection strategy, so they cannot "
            "calibrate the threshold. Label some random picks too: `select --random-share 0.2`."
        )
    if distinct < (1 - _MANY_COPIES) * len(data.known):
        warn(
            f"The {len(data.known):,} images are near-copies of {distinct:,} scenes, so the "
            "threshold is set for new scenes. To group them otherwise, add a `group` column."
        )
    held = set(data.known.targets[parts.out_of_fold.rows].tolist())
    scarce = data.known.targets[parts.distinct].bincount().tolist()
    if lone := [
        n
        for k, n in enumerate(data.classes)
        if k not in held and (scarce[k] == 1 or any(data.images.groups))
    ]:
        warn(
            "A class with one image, scene or group cannot be calibrated, so more of its images "
            f"may be flagged than alpha says: {some(lone)}."
        )
    if not per_class and (hit := _flagged_too_often(flagged, alpha)):
        warn(
            f"The threshold flags some classes far more often than alpha: {some(hit)}. Add images "
            "of them, or pass --per-class."
        )


def _flagged_too_often(flagged: dict[str, list[int]], alpha: float) -> list[str]:
    often = {name: pair for name, pair in flagged.items() if pair[0] > 2 * alpha * pair[1]}
    if not often:
        return []
    from scipy.special import bdtrc

    return [
        f"{name} ({count} of {total})"
        for name, (count, total) in often.items()
        if bdtrc(count - 1, total, alpha) < 0.1 / len(flagged)
    ]
