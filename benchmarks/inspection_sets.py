"""The sets of inspection.py, with their patch features, which are too slow to compute twice."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image, ImageDraw

import tau_probe
from tau_probe.core.patches import PATCHES, Patches
from tau_probe.data.datasets.inspection_sets import InspectionSet, inspection_set
from tau_probe.detect.patches.models import CellGaussian, PatchBank, PatchSubspace, PlaceScale

TEXTURED = "magnetic_tile"
_FINE = 4  # Cracks are drawn this many times larger, so that they can be thinner than a pixel.
_FITS, _MAPS = {}, {}


@dataclass
class Embedded:
    train: tau_probe.Embeddings
    good: tau_probe.Embeddings
    defective: tau_probe.Embeddings


def sets(arguments):
    roots = sorted((arguments.data / "inspect").iterdir())
    return {root.name: found for root in roots if (found := inspection_set(root))}


def embedded(arguments, name, found, defects="defective"):
    """The set's features, as `fit --inspect` computes them. `--features` keeps them for later."""
    folder = Path(arguments.features or ".") / arguments.backbone.replace("/", "-")
    folder.mkdir(parents=True, exist_ok=True)
    parts = {"train": found.train, "good": found.good, defects: found.defective}
    files = {part: folder / f"{name}-{part}.pt" for part in parts}
    if missing := [part for part, file in files.items() if not file.exists()]:
        probe = tau_probe.Probe.fit(
            found.train[:1], inspect=True, backbone=arguments.backbone, image_size=448
        )
        for part in missing:
            _save(probe.embed(parts[part]), files[part])
    return Embedded(*(_load(files[part], paths) for part, paths in parts.items()))


def _save(images, file):
    patches = images.extras[PATCHES]
    grids = [patches.grid(row).half() for row in range(len(images))]
    kept = {"outputs": images.pooled().outputs, "hashes": images.hashes}
    torch.save(kept | {"grids": grids, "sizes": list(patches.sizes)}, file.with_suffix(".part"))
    file.with_suffix(".part").replace(file)


def _load(file, paths):
    kept = torch.load(file, weights_only=True, mmap=True)
    extras = kept["outputs"] | {PATCHES: Patches.of(kept["grids"], kept["sizes"])}
    return tau_probe.Embeddings(extras.pop("features"), paths, hashes=kept["hashes"], extras=extras)


@contextmanager
def fitted_once():
    """The models of known patches remember their fits and maps, which junk has no bearing on.

    Fits on the same good images then cost a second where they would take a minute.
    """

    def remembering(kind):
        fit, forward = kind.fit, kind.forward

        def fit_once(self, known, *settings):
            numbers = [each for each in settings if not isinstance(each, torch.nn.Module)]
            self.key = kind.__name__, known.features.numpy().tobytes(), known.seed, *numbers
            if self.key not in _FITS:
                fit(self, known, *settings)
                _FITS[self.key] = self.state_dict()
            self.restore(_FITS[self.key])

        def forward_once(self, grids):
            key = self.key, grids.shape, grids.sum(-1).numpy().tobytes()
            if key not in _MAPS:
                _MAPS[key] = forward(self, grids)
            return _MAPS[key]

        return patch.multiple(kind, fit=fit_once, forward=forward_once)

    with ExitStack() as stack:
        for kind in (PatchBank, PatchSubspace, PlaceScale, CellGaussian):
            stack.enter_context(remembering(kind))
        yield


def with_drawn_cracks(found):
    """The same good images, and as the defective ones, each held-out image with a crack on it."""
    random, paths = np.random.default_rng(0), []
    for folder in ("cracks", "masks"):
        Path(folder).mkdir()
    for number, path in enumerate(found.good):
        image = Image.open(path).convert("RGB")
        crack = _crack(image.size, random)
        darker = np.asarray(image) * (1 - random.uniform(0.3, 0.6) * crack[..., None])
        paths.append(str(Path(f"cracks/{number:03}.png").resolve()))
        Image.fromarray(darker.round().astype(np.uint8)).save(paths[-1])
        Image.fromarray(crack > 0.1).save(f"masks/{number:03}.png")
    return InspectionSet(found.train, found.good, paths, Path("masks").resolve())


def _crack(size, random):
    """How much of each pixel a wandering line covers. It is 1 to 2 of 448 pixels wide."""
    side, steps = np.sqrt(size[0] * size[1]), 30
    angles = random.uniform(0, 2 * np.pi) + random.normal(0, 0.25, steps).cumsum()
    angles += random.normal(0, 0.4, steps)
    points = np.stack([np.cos(angles), np.sin(angles)], 1).cumsum(0)
    points = (points - points.mean(0)) * random.uniform(0.15, 0.4) * side / steps
    points += random.uniform(0.25, 0.75, 2) * size
    fine = Image.new("L", (size[0] * _FINE, size[1] * _FINE))
    width = max(1, round(random.uniform(1, 2) * side / 448 * _FINE))
    ImageDraw.Draw(fine).line((points * _FINE).ravel().tolist(), 255, width)
    return np.asarray(fine.reduce(_FINE)) / 255
