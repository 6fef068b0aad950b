"""Evaluating heat maps: each defective image's masks, and how well its map matches them."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.patches import joined
from tau_probe.data.datasets.inspection_sets import inspection_set
from tau_probe.data.datasets.masks import Masks, find_masks
from tau_probe.data.decode.mask import read_mask
from tau_probe.data.input_types import Images, ImageSets, named_sets
from tau_probe.detect.detector import Detector
from tau_probe.detect.evaluation import Measured
from tau_probe.detect.patches.maps import heats, no_maps_message
from tau_probe.detect.patches.pixel_metrics import pixel_metrics
from tau_probe.encode.reader import Reader

_DEFECTIVE = "defective"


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
    """Pixel AUROC and PRO, over every pixel at the images' own sizes; empty if none is marked."""
    maps = joined([good.verdicts.map, defective.verdicts.map])
    each = [heat for heat in heats(maps, torch.zeros(len(maps))) if heat]
    files = [()] * len(good.scores) + [masks[path] for path in defective.embeddings.paths]

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for heat, own in zip(each, files, strict=True):
            marked = np.zeros(heat.size, bool)
            for file in own:
                marked |= read_mask(file, heat.size)
            yield heat.at(heat.size), marked

    found = pixel_metrics(pairs(), max(float(heat.grid.max()) for heat in each))
    return dict(zip(("pixel_auroc", "pro"), found, strict=True)) if found else {}
