"""A folder with an annotation file for each image, as YOLO and Pascal VOC have."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require, some
from tau_probe.data.boxes import NO_BOX
from tau_probe.data.folders import has_image_suffix, is_hidden, walk
from .base import AnnotatedImage, Changes

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")


@dataclass
class Sidecars:
    """`folder/a/b.SUFFIX` is about `pictures/a/b.jpg`.

    Attributes:
        original: The folder to copy for a correction: `folder`, or one that holds several splits.
        only: The images of one split, as their paths in `pictures` without a suffix.
    """

    suffix: ClassVar[str]

    folder: Path
    pictures: Path
    original: Path
    only: Collection[str] | None = None

    def read(self, file: Path, image: str) -> AnnotatedImage:
        """`image` is the picture that has the file's name, or empty."""
        raise NotImplementedError

    def images(self, passed_over: Counter[str]) -> Iterator[AnnotatedImage]:
        by_stem = defaultdict(list)
        for item in walk(str(self.pictures), Counter(), labelled=False):
            if has_image_suffix(item.path):
                by_stem[stem_in(self.pictures, item.path)].append(item.path)
        found = []
        for file in annotation_files(self.folder, self.suffix):
            if self._is_wanted(stem := stem_in(self.folder, file)):
                found.append(self._read(file, by_stem.pop(stem, [])))
        require(
            not found or any(image.path != image.source for image in found),
            f"No image in {self.pictures} goes with the annotations in {self.folder}. Give their "
            f"folder as {argument('root')}.",
        )
        used = {image.path for image in found}
        passed_over[NO_BOX] += sum(
            self._is_wanted(stem) and paths[0] not in used for stem, paths in by_stem.items()
        )
        return iter(sorted(found, key=lambda image: image.path))

    def _is_wanted(self, stem: str) -> bool:
        return self.only is None or stem in self.only

    def _read(self, file: Path, pictures: list[str]) -> AnnotatedImage:
        try:
            image = self.read(file, pictures[0] if len(pictures) == 1 else "")
        except TauProbeError as error:
            return AnnotatedImage(str(file), str(file), problem=str(error).rstrip("."))
        if not image.path:
            image.path = str(file)
            if image.boxes:
                missing = f"no image in {self.pictures} has its name"
                image.problem = f"it could be about {some(pictures)}" if pictures else missing
        return image

    def copied(self, changes: Changes, out: Path) -> list[tuple[Path, Path]]:
        """Copy the annotations in `original`. Return each file that changes, and its copy."""
        for file in self.original.rglob("*"):
            if file.is_file() and (file.suffix.lower() == self.suffix or file.name in NAME_FILES):
                copy = out / file.relative_to(self.original)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        return [(file, out / file.relative_to(self.original)) for file in map(Path, changes)]


def annotation_files(folder: Path, suffix: str) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for name in sorted(names):
            is_other = is_hidden(name) or name in NAME_FILES or name.startswith("README")
            if name.lower().endswith(suffix) and not is_other:
                yield Path(parent, name)


def stem_in(folder: Path, path: str | Path) -> str:
    return os.path.splitext(os.path.relpath(path, folder))[0]
