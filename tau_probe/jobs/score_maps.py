"""Writing heat maps: a grey PNG for each image, black wherever nothing is flagged."""

import os
import re
from pathlib import Path

import numpy as np
from PIL import Image

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require
from tau_probe.core.files import PathLike, check_writable, expanded, replacing
from tau_probe.core.image_ref import SEPARATOR
from tau_probe.data.items import absolute
from tau_probe.detect.detector import Detector
from tau_probe.detect.patches.maps import no_maps_message
from tau_probe.detect.scores import Scores

_MAX_FLOAT_SIDE = 2048  # A bound on memory: a larger map is made at this size, and then enlarged.


class MapWriter:
    """`pool/a/b.jpg` gives `FOLDER/a/b.jpg.png`, so that no two images share a name."""

    def __init__(self, folder: PathLike, detector: Detector, pool: object) -> None:
        require(detector.model.locates, no_maps_message())
        check_writable(folder, folder=True)
        self._folder, self._rows = expanded(folder), 0
        entries = pool if isinstance(pool, list | tuple) else [pool]
        given = [expanded(e).absolute() for e in entries if isinstance(e, str | os.PathLike)]
        require(
            not any(self._folder.resolve().is_relative_to(path.resolve()) for path in given),
            f"{folder} is inside the pool, where maps would be scored as images. Choose another "
            f"folder for {argument('maps')}.",
        )
        folders = [path if os.path.isdir(path) else path.parent for path in given]
        self._base = Path(os.path.normpath(os.path.commonpath(folders or [Path.cwd()])))

    def write(self, scores: Scores) -> None:
        for row, (path, heat) in enumerate(zip(scores.path, scores.heat, strict=True), self._rows):
            if heat is None:
                continue
            levels = (255 * heat.shown(heat.within(_MAX_FLOAT_SIDE))).round().astype(np.uint8)
            image = Image.fromarray(levels).resize(heat.size[::-1], Image.Resampling.NEAREST)
            with replacing(self._folder / f"{self._name(path) or row}.png") as scratch:
                image.save(scratch, "PNG")
        self._rows += len(scores)

    def _name(self, path: str) -> str:
        """Always inside the folder, whatever a table or an archive calls its images."""
        whole = absolute(path).removeprefix(f"{self._base}{os.sep}")
        parts = re.split(rf"{SEPARATOR}|:?[/\\]", whole)
        return "/".join("_" + part if part in (".", "..") else part for part in parts if part)
