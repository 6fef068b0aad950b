"""Test and calibration images that repeat fitted ones, and so would flatter a probe."""

import torch
from torch import Tensor

from tau_probe.core.duplicates import duplicates_of_known
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError
from .batches import FittingSet
from .clips import continues_a_clip
from .diagnostics import Diagnostic, RepeatsLeftOut
from .fitted_images import FittedImages
from .splits import Groups, find_groups


class UnusableImagesError(TauProbeError):
    """Images that should test or calibrate a probe cannot."""


def without_copies(
    fitted: FittedImages, images: Embeddings, role: str
) -> tuple[Embeddings, list[Diagnostic]]:
    """Leave out the very files that were fitted on."""
    identities = fitted.identities()
    is_copy = torch.tensor([key in identities for key in images.identities()], dtype=torch.bool)
    return _without(images, is_copy, role, "were also fitted on")


def without_leaks(
    fitted: FittedImages, images: Embeddings, role: str
) -> tuple[Embeddings, list[Diagnostic]]:
    """Leave out copies, near-duplicates, and the images of a fitted group or clip."""
    images, diagnostics = without_copies(fitted, images, role)
    sample = fitted.sample
    names = {name.casefold() for name in sample.groups if name}
    in_group = torch.tensor([name.casefold() in names for name in images.groups])
    images, found = _without(images, in_group, role, "share a group with fitted ones", most=1)
    diagnostics += found
    if len(sample) < 2:
        return images, diagnostics
    known = groups_of(sample)
    continues = continues_a_clip(images.features, sample.features, known.leaders, known.is_frame)
    if continues.any():
        leaders = groups_of(images).leaders
        in_clip = torch.isin(leaders, leaders[continues])
        images, found = _without(images, in_clip, role, "are frames of a fitted clip", most=1)
        diagnostics += found
    repeated = duplicates_of_known(images.features, sample.features, sample.rows.class_numbers())
    images, found = _without(images, repeated, role, "are near-duplicates of fitted ones")
    diagnostics += found
    return images, diagnostics


def groups_of(images: Embeddings) -> Groups:
    """Which of these images depend on each other."""
    targets = images.rows.class_numbers()
    return find_groups(FittingSet(images.outputs, targets, len(targets.unique())), images.rows)


def _without(
    images: Embeddings, leaked: Tensor, role: str, relation: str, most: float = 0.5
) -> tuple[Embeddings, list[Diagnostic]]:
    """If more than the share `most` has leaked, or all of it, these are the wrong images."""
    if not leaked.any():
        return images, []
    paths = [images.name(row) for row in leaked.nonzero()[:, 0].tolist()]
    found = RepeatsLeftOut(role, relation, paths)
    if len(paths) > most * len(images) or leaked.all():
        raise UnusableImagesError(f"{found.cause()} Use other images.")
    return images[~leaked], [found]
