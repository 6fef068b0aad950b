"""Finding the masks that mark each image's defects."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from tau_probe.core.errors import require, some
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.image_ref import SEPARATOR, ImageRef
from tau_probe.data.folders import walk

Masks = Mapping[str, Sequence[str]]  # an image's path, to files of which any marks a defect


def find_masks(folder: PathLike, images: Sequence[str]) -> Masks:
    """`crack/007.jpg` has `007.png`, `007_mask.png` or the files in `007/`, in `crack/` or not.

    The page `scan.tif::3` has `scan.tif/3.png`, or else that page of the mask of `scan.tif`.
    """
    top = expanded(folder)
    by_name: dict[tuple[str, ...], list[str]] = {}
    for mask in walk(str(top), Counter()):
        *above, name = Path(mask.path).relative_to(top).with_suffix("").parts
        for key in {(*above, name), (*above, name.removesuffix("_mask")), tuple(above)}:
            by_name.setdefault(key, []).append(mask.path)

    def key_of(image: str) -> tuple[str, ...]:
        parts = Path(os.path.splitext(image.replace(SEPARATOR, "/"))[0]).absolute().parts
        endings = (parts[start:] for start in range(len(parts)))  # the longest first
        return next((ending for ending in endings if ending in by_name), ())

    keys: dict[str, tuple[tuple[str, ...], str]] = {}  # with the page to take of each mask
    for image in images:
        ref = ImageRef.parse(image)
        if (key := key_of(image)) or ref.frame is None:
            keys[image] = key, ""
        else:
            keys[image] = key_of(str(ref.without_region())), ref.region
    uses = Counter(keys.values())
    shared = [image for image, key in keys.items() if key[0] and uses[key] > 1]
    require(
        not shared,
        f"One mask's name fits several images: {some(shared)}. Give {folder} the same "
        "sub-folders as the images.",
    )
    return {
        image: [file + page for file in by_name[key]] if key else []
        for image, (key, page) in keys.items()
    }
