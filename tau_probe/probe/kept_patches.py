"""Patches for the images that a probe keeps, so that `update` can refit a probe that reads them."""

from collections.abc import Iterable
from dataclasses import replace

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.core.patches import PATCHES, Patches, joined
from tau_probe.detect.fitted_images import FittedImages
from tau_probe.detect.model import Model
from tau_probe.detect.scorers import Inspection
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.patch_spill import PatchSpiller
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader

Found = dict[str, Patches]  # one row for each image, by its identity


def with_patches(model: Model, new: Embeddings, encoder: Encoder | None) -> FittedImages:
    """The model's kept images. Those that are not among `new`, nor junk, are embedded again."""
    kept = model.fitted_images
    found = _of_junk(model) | _by_identity(new)
    roles = {"sample": kept.sample, "calibration": kept.calibration}
    for role, images in roles.items():
        if not len(images):
            continue
        missing = images[[row for row, key in enumerate(images.identities()) if key not in found]]
        if len(missing):
            found |= _embedded_again(missing, encoder, sampled=role == "sample")
        patches = joined(found[key] for key in images.identities())
        roles[role] = replace(images, extras=images.extras | {PATCHES: patches})
    return replace(kept, sample=roles["sample"], calibration=roles["calibration"])


def _by_identity(images: Embeddings) -> Found:
    patches = Patches.of(images.extras[PATCHES])
    return {key: patches[[row]] for row, key in enumerate(images.identities())}


def _of_junk(model: Model) -> Found:
    """What the probe keeps of each junk image: a column of its unusual patches, or none."""
    sample, first = model.fitted_images.sample, model.first_scorer
    keys = [
        key for key, label in zip(sample.identities(), sample.labels, strict=True) if label == JUNK
    ]
    nothing = Patches([None], [(1, 1)], model.widths[PATCHES])
    if not isinstance(first, Inspection):
        return dict.fromkeys(keys, nothing)
    if first.defects is None:
        return {}
    columns = Patches.of(first.defects.examples[:, :, None])
    # It learned from the latest junk, so both are counted from their ends.
    rows = zip(reversed(keys), reversed(range(len(columns))), strict=False)
    return dict.fromkeys(keys, nothing) | {key: columns[[row]] for key, row in rows}


def _embedded_again(images: Embeddings, encoder: Encoder | None, *, sampled: bool) -> Found:
    if encoder is None or not all(images.paths):
        raise _cannot_update("some were not files")
    label_of = dict(zip(images.identities(), images.labels, strict=True))
    path_of = dict(zip(images.identities(), images.paths, strict=True))
    spill = PatchSpiller(len(images), sampled=sampled)
    found: Found = {}
    for part in _read(images.paths, encoder):
        found |= _by_identity(spill(part.labelled(map(label_of.get, part.identities()))))
    if changed := [path for key, path in path_of.items() if key not in found]:
        raise _cannot_update(f"{changed[0]} has changed")
    return found


def _read(paths: list[str], encoder: Encoder) -> Iterable[Embeddings]:
    try:
        reader = Reader(paths, labelled=False, strict=True)
        for chunk in reader.chunks(encoder, Request(frozenset([PATCHES]))):
            reader.unreadable.check(chunk.paths, chunk.errors)
            yield chunk.embeddings
    except TauProbeError as error:
        raise _cannot_update(str(error).rstrip(".")) from error


def _cannot_update(reason: str) -> TauProbeError:
    return TauProbeError(
        f"This probe keeps no patches of its known images, so it cannot be updated without them "
        f"({reason}). Pass them too, beside the new ones, or fit again."
    )
