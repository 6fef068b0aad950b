"""Evaluating heat maps: each defective image's masks, and how well its map matches them."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from PIL import Image, ImageOps

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief, require, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.patches import joined
from tau_probe.data.datasets.inspection_sets import inspection_set
from tau_probe.data.datasets.masks import Masks, find_masks
from tau_probe.data.input_types import Images, ImageSets, named_sets
from tau_probe.detect.detector import Detector
from tau_probe.detect.evaluation import Measured
from tau_probe.detect.patches.maps import heats, no_maps_message
from tau_probe.detect.patches.pixel_metrics import pixel_metrics
from tau_probe.encode.reader import Reader

_DEFECTIVE = "defective"
_SAME_SHAPE = 0.02  # the difference in aspect ratio that rounding a resized mask may cause
_JPEG_NOISE = 127  # JPEG blurs a mask's edges, so only values above this mark a defect.


def sets_in(known: Images, ood: ImageSets | None) -> tuple[Images, ImageSets | None, Masks]:
    """An inspection set's good and defective test images, and its masks. Others are unchanged."""
    found = inspection_set(known)
    if found is None:
        return known, ood, {}
    require(found.good, f"{known} has no good test images to compare the defective ones with.")
    defective = {_DEFECTIVE: found.defective} if found.defective else {}
    return found.good, defective | named_sets(ood), found.masks()


def masks_for(
    detector: Detector, folder: PathLike | None, own: Masks, sets: Mapping[str, Reader]
) -> dict[str, Masks]:
    """The masks of each set that has them, found before any image is embedded."""
    if folder is None:
        if not (detector.model.locates and any(own.values())):
            return {}
        if missing := _missing(own):
            warn(f"The maps are not measured. {missing}")
            return {}
        return {_DEFECTIVE: own}
    require(detector.model.locates, no_maps_message())
    require(sets, f"{argument('masks')} needs the defective images too, as {argument('ood')}.")
    paths = [item.path for reader in sets.values() for item in reader.items()]
    require(
        paths and all(paths), f"Masks are matched by file name, so {argument('ood')} must be files."
    )
    require(
        expanded(folder).is_dir(), f"{argument('masks')} takes a folder, and {folder} is not one."
    )
    masks = find_masks(folder, paths)
    require(not _missing(masks), _missing(masks))
    return dict.fromkeys(sets, masks)


def _missing(masks: Masks) -> str:
    missing = [image for image, files in masks.items() if not files]
    if not missing:
        return ""
    return (
        f"{len(missing):,} defective images have no mask: {some(missing)}. The mask of 007.jpg is "
        "007.png or 007_mask.png."
    )


def located(good: Measured, defective: Measured, masks: Masks) -> dict[str, float]:
    """Pixel AUROC and PRO, over every pixel of the good and defective images at their own sizes."""
    maps = joined([good.verdicts.map, defective.verdicts.map])
    each = [heat for heat in heats(maps, torch.zeros(len(maps))) if heat]
    files = [()] * len(good.scores) + [masks[path] for path in defective.embeddings.paths]

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for heat, own in zip(each, files, strict=True):
            marked = np.zeros(heat.size, bool)
            for file in own:
                marked |= _read_mask(file, heat.size)
            yield heat.at(heat.size), marked

    found = pixel_metrics(pairs(), max(float(heat.grid.max()) for heat in each))
    if found is None:
        raise TauProbeError("The masks mark nothing. A defect is any pixel that is not zero.")
    return dict(zip(("pixel_auroc", "pro"), found, strict=True))


def _read_mask(path: str, size: tuple[int, int]) -> np.ndarray:
    try:
        with Image.open(path) as stored:
            noise = _JPEG_NOISE if stored.format == "JPEG" else 0
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise TauProbeError(f"Cannot read the mask {path}: {brief(error)}.") from error
    require(
        abs(image.height * size[1] / (image.width * size[0]) - 1) <= _SAME_SHAPE,
        f"The mask {path} is {image.width} x {image.height} pixels, and its image "
        f"{size[1]} x {size[0]}. They must have one shape.",
    )
    values = np.atleast_3d(np.asarray(image.resize(size[::-1], Image.Resampling.NEAREST)))
    if image.mode in ("RGBA", "LA"):
        colours, alpha = values[..., :-1], values[..., -1:]
        # A mask that was painted on a transparent layer is its alpha channel.
        values = colours if alpha.all() else alpha
    return np.asarray((values > noise).any(2))
