"""Finding the masks that mark each image's defects."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from tau_probe.core.errors import require, some
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.image_ref import SEPARATOR
from tau_probe.data.folders import walk

Masks = Mapping[str, Sequence[str]]  # an image's path, to files of which any marks a defect


def find_masks(folder: PathLike, images: Sequence[str]) -> Masks:
    """`crack/007.jpg` has `007.png`, `007_mask.png` or the files in `007/`, in `crack/` or not."""
    top = expanded(folder)
    by_name: dict[tuple[str, ...], list[str]] = {}
    for mask in walk(str(top), Counter()):
        *above, name = Path(mask.path).relative_to(top).with_suffix("").parts
        for key in {(*above, name), (*above, name.removesuffix("_mask")), tuple(above)}:
            by_name.setdefault(key, []).append(mask.path)
    keys = {}
    for image in images:
        parts = Path(os.path.splitext(image.replace(SEPARATOR, "/"))[0]).absolute().parts
        endings = (parts[start:] for start in range(len(parts)))  # the longest first
        keys[image] = next((ending for ending in endings if ending in by_name), ())
    uses = Counter(keys.values())
    shared = [image for image, key in keys.items() if key and uses[key] > 1]
    require(
        not shared,
        f"One mask's name fits several images: {some(shared)}. Give {folder} the same "
        "sub-folders as the images.",
    )
    return {image: by_name[key] if key else [] for image, key in keys.items()}
