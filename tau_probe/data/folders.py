"""Listing the images under a folder, local or remote, in a stable order."""

import os
from collections import Counter
from collections.abc import Iterator

from tau_probe.core.errors import brief
from tau_probe.core.image_ref import is_archive
from .decode.images import SUFFIX, looks_like_image
from .decode.video_index import is_video
from .items import Item

HIDDEN = "hidden or system file"
NOT_AN_IMAGE = "not an image"
REVISITED = "link to a folder listed already"
_SYSTEM_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "__pycache__",
    "dicomdir",
}


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in _SYSTEM_NAMES


def has_image_suffix(name: str) -> bool:
    return SUFFIX.search(name) is not None


def reason_to_pass_over(relative: str) -> str | None:
    """Judge a file by its name alone, where opening it is costly."""
    if any(map(is_hidden, relative.split("/"))):
        return HIDDEN
    return None if has_image_suffix(relative) else NOT_AN_IMAGE


def walk(root: str, passed_over: Counter[str], *, labelled: bool = True) -> Iterator[Item]:
    """Yield images, videos and archives, labelled by their first folder under `root`."""
    real_root = os.path.realpath(root)
    visited = {real_root}

    def is_new(folder: str) -> bool:
        real = os.path.realpath(folder)
        # A link into the tree would list a folder twice, and one to a parent would leave the tree.
        leads_back = os.path.islink(folder) and (
            _is_listed_under(real, real_root) or _is_listed_under(real_root, real)
        )
        if leads_back or real in visited:
            passed_over[REVISITED] += 1
            return False
        visited.add(real)
        return True

    def visit(folder: str, label: str | None) -> Iterator[Item]:
        try:
            with os.scandir(folder) as entries:
                # A folder sorts as its path does, so the rows come out sorted by path.
                names = sorted(f"{e.name}/" if _is_folder(e) else e.name for e in entries)
        except OSError as error:
            yield Item(folder, label, error=f"cannot list the folder: {brief(error)}")
            return
        for listed in names:
            name = listed.removesuffix("/")
            path = os.path.join(folder, name)
            if is_hidden(name):
                passed_over[HIDDEN] += 1
            elif listed != name:
                if is_new(path):
                    yield from visit(path, (label or name) if labelled else None)
            elif (
                has_image_suffix(name)
                or is_archive(name)
                or is_video(path)
                or (os.path.isfile(path) and looks_like_image(path))
            ):
                yield Item(path, label)
            else:
                passed_over[NOT_AN_IMAGE] += 1

    return visit(root, None)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_listed_under(path: str, folder: str) -> bool:
    prefix = os.path.join(folder, "")
    return path.startswith(prefix) and not any(map(is_hidden, path[len(prefix) :].split(os.sep)))
