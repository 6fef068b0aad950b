"""`torchvision://cifar10/train` and its like: downloaded once, and kept as a zip of PNG files."""

import io
import sys
import tempfile
import zipfile
from contextlib import redirect_stdout

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import cache_folder, replacing

SCHEME = "torchvision://"
_NAMES = [f"{name}/{split}" for name in ("cifar10", "svhn") for split in ("train", "test")]


def local_copy(url: str) -> str:
    wanted = url.removeprefix(SCHEME).rstrip("/").lower()
    if wanted not in _NAMES:
        raise TauProbeError(f"Unknown data set {url}. After {SCHEME} come {', '.join(_NAMES)}.")
    name, split = wanted.split("/")
    path = cache_folder() / "datasets" / f"{name}-{split}.zip"
    if path.exists():
        return str(path)
    from torchvision import datasets

    with tempfile.TemporaryDirectory() as download, redirect_stdout(sys.stderr):
        try:  # torchvision opens the official files only once their checksums match.
            if name == "cifar10":
                images = datasets.CIFAR10(download, train=split == "train", download=True)
            else:
                images = datasets.SVHN(download, split=split, download=True)
        except (OSError, RuntimeError) as error:
            raise TauProbeError(f"Cannot download {url}: {brief(error)}.") from error
    classes = getattr(images, "classes", range(10))
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for number in range(len(images)):
            image, target = images[number]
            encoded = io.BytesIO()
            image.save(encoded, "PNG")
            archive.writestr(f"{classes[target]}/{number:06d}.png", encoded.getvalue())
    return str(path)
