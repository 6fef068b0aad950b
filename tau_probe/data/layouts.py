"""Folder layouts whose first level is not a list of classes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from tau_probe.core.errors import TauProbeError, some, warn

UNLABELLED_FOLDERS = ("no_label", "_unlabeled")  # CVAT's and FiftyOne's
_SPLIT = re.compile(
    r"(train)(?:ing)?|(val)(?:id(?:ation)?)?|(test)(?:ing)?|(dev)|(eval)(?:uation)?"
)
IMAGE_FOLDERS = re.compile(r"(jpeg|png)?(images?|imgs?)", re.IGNORECASE)
_MASKS = re.compile(r"masks?|labels?|annotations?|ann|gt|ground_?truth|seg(mentation.*|s)?")
# Bounds on memory. A layout shows in its top folders.
_MAX_DEPTH = 5
_MAX_FOLDERS = 50_000

Parts = tuple[str, ...]


class FolderLayout:
    """Collects the folders of one data set, and refuses those whose folders are not classes.

    In a message, `separator` joins `root` to a folder below it. It is None where a user cannot
    pass such a folder, as in an archive.
    """

    def __init__(self, root: str, separator: str | None = "/") -> None:
        self._root, self._separator = root.rstrip("/") or root, separator
        self._children: dict[Parts, set[str]] = defaultdict(set)
        self._shard_names: dict[Parts, set[str]] = defaultdict(set)
        self._folders_seen = 0
        self._loose_image: str | None = None

    def add_image(self, relative: str) -> None:
        folders = self._add(relative)
        if not folders:
            self._loose_image = self._loose_image or relative

    def add_archive(self, relative: str) -> None:
        """A hub names its shards after their split, as in `train-00000-of-00002.parquet`."""
        name = re.sub(r"(-?\d+(-of-.*)?)?\..*", "", os.path.basename(relative))
        self._shard_names[self._add(relative)].add(name)

    def check(self, *, by_last_folder: bool = False) -> None:
        self.check_splits()
        self._check_masks()
        top = self._children[()]
        if top and self._loose_image and not by_last_folder:
            raise TauProbeError(
                f"{self._root} has loose images beside its class folders, such as "
                f"{self._root}/{self._loose_image}. Move them into a class, or list the images in "
                "a table, where a label may be empty."
            )
        nested = [name for name in sorted(top) if len(self._children.get((name,), ())) > 1]
        if nested and (len(top) > 1 or not by_last_folder):
            outer, inner = nested[0], min(self._children[nested[0],])
            level, label = ("innermost", inner) if by_last_folder else ("first", outer)
            warn(
                f"{self._root} has folders within folders. The labels come from the {level} level, "
                f"so {outer}/{inner} is of the class {label!r}. For another level, use a table."
            )

    def check_splits(self) -> None:
        for parent, names in sorted(self._shard_names.items()):
            if splits := split_folders(names):
                train = next((name for name in splits if "train" in name.lower()), splits[0])
                raise TauProbeError(
                    f"{self._path(parent)} holds the shards of several splits: "
                    f"{' and '.join(splits)}. Pass those of one, such as "
                    f"{self._path((*parent, train))}*."
                )
        for parent in sorted(self._children, key=lambda parts: (len(parts), parts)):
            if splits := split_folders(self._children[parent]):
                raise TauProbeError(
                    f"{self._root} looks like a data set root: "
                    f"{' and '.join('/'.join((*parent, name)) for name in splits)} are its splits, "
                    f"not classes. {self._advice(parent, splits)} {self._advice_if_classes(parent)}"
                )

    def _add(self, relative: str) -> Parts:
        names = [name for name in relative.split("/")[:-1] if name not in ("", ".")]
        folders = tuple(names[:_MAX_DEPTH])
        for depth, name in enumerate(folders):
            if self._folders_seen < _MAX_FOLDERS and name not in self._children[folders[:depth]]:
                self._children[folders[:depth]].add(name)
                self._folders_seen += 1
        return folders

    def _advice(self, parent: Parts, splits: list[str]) -> str:
        train = next((name for name in splits if "train" in name.lower()), None)
        if train is None:
            return "Pass one of them. None is for training, so keep any test images out of a fit."
        below: Parts = (*parent, train)
        # Go down through wrappers, as in `train/images` or `seg_train/seg_train`.
        while True:
            inner = self._children.get(below, set())
            name = min(inner) if len(inner) == 1 else _images_folder(inner)
            if name is None or not (IMAGE_FOLDERS.fullmatch(name) or name == below[-1]):
                break
            below = (*below, name)
        if self._separator is None:
            return f"Unpack it, and fit on its folder {'/'.join(below)}."
        return f"Fit on {self._path(below)}, and keep the others for `eval`."

    def _check_masks(self) -> None:
        for parent, names in sorted(self._children.items()):
            on_disk = not parent and os.path.isdir(self._root)  # YOLO's labels/ holds only text.
            beside = {*names, *os.listdir(self._root)} if on_disk else names
            if images := _images_folder(beside):
                masks = min(name for name in beside if _MASKS.fullmatch(name.lower()))
                raise TauProbeError(
                    f"{self._path(parent)} has {images}/ beside {masks}/, which are not classes. "
                    f"{'Pass' if self._separator else 'Unpack it, and pass'} "
                    f"{self._path((*parent, images))}. {self._advice_if_classes(parent)}"
                )

    def _advice_if_classes(self, parent: Parts) -> str:
        siblings = sorted(self._children[parent[:-1]]) if parent else []
        if len(siblings) > 1:
            return f"If {some(siblings)} are classes, list the images to fit on in a table."
        return "If they are classes, list the images in a table."

    def _path(self, parts: Parts) -> str:
        return (self._separator or "::").join(filter(None, [self._root, "/".join(parts)]))


def split_folders(names: Iterable[str]) -> list[str]:
    """Names that differ only in a word for a split: `train` and `val`, `seg_train`, `seg_test`.

    One such name among others may be a real class, as `train` is beside `bus` and `car`.
    """
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        if found := _SPLIT.search(name.lower()):
            rest_of_name = name.lower().replace(found[0], "", 1)
            split = found[found.lastindex or 0]  # `val` for `validation`, and so on
            alike[rest_of_name].setdefault(split, name)
    return next((list(roles.values()) for roles in alike.values() if len(roles) > 1), [])


def _images_folder(names: set[str]) -> str | None:
    """`images`, if `masks` or its like is beside it."""
    if not any(_MASKS.fullmatch(name.lower()) for name in names):
        return None
    return min((name for name in names if IMAGE_FOLDERS.fullmatch(name)), default=None)
