"""Telling a detection set by its path, and finding its splits, images and class names."""

import os
import re
import shlex
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.core.files import PathLike
from tau_probe.core.image_ref import SEPARATOR
from tau_probe.data.folders import walk
from tau_probe.data.layouts import IMAGE_FOLDERS, split_folders
from .base import CORRECTED, Annotations, read_text
from .coco import Coco
from .sidecars import NAME_FILES, annotation_files
from .voc import Voc
from .yolo import Yolo

Splits = dict[str, list[Annotations]]  # A set that is not divided has one, named "".

_DESCRIPTIONS = ("data.yaml", "dataset.yaml")
_SPLITS = ("train", "val", "test")
_LABEL_FOLDERS = re.compile(r"(labels|annotations)(\.corrected.*)?", re.IGNORECASE)
_FILES_TRIED = 100  # The first files may be of images with no box.
_LEVELS = 3  # how far above its annotations a set's root may be


def splits_at(path: str, root: PathLike | None) -> Splits | None:
    """None if it is no detection set. After `::` comes a split, or the data set of results."""
    part = ""
    if SEPARATOR in path and not os.path.lexists(path):
        path, _, part = path.partition(SEPARATOR)
    given = Path(path)
    if given.suffix.lower() == ".json" and given.is_file():
        return {"": [Coco(path, root, part)]}
    if given.suffix.lower() in (".yaml", ".yml") and given.is_file():
        splits: Splits | None = _of_description(given)
    elif given.name in ("*.txt", "*.xml") and given.parent.is_dir():
        kind = Voc if given.suffix == Voc.suffix else Yolo
        splits = {"": [_sidecars(kind, given.parent, Path(root or given.parent))]}
    elif given.suffix.lower() == Voc.suffix and given.is_file():
        pictures = root or _pictures_for(given.parent) or given.parent
        splits = {"": [Voc(given.parent, Path(pictures), given.parent, {given.stem})]}
    else:
        splits = _of_folder(given, root) if given.is_dir() else None
    if splits is None or not part:
        return splits
    named = ", ".join(filter(None, splits)) or "none"
    require(part in splits, f"{path} has no split {part!r}. It has {named}.")
    return {"": splits[part]}


def boxes_beside(folder: str) -> str:
    """What to pass for the boxes of a folder that is read as whole images, if it has any."""
    if os.path.isfile(exported := os.path.join(folder, "_annotations.coco.json")):  # Roboflow's
        return shlex.quote(exported)
    with suppress(OSError), os.scandir(folder) as entries:
        for file in (Path(entry.path) for entry in islice(entries, _FILES_TRIED)):
            for kind in (Voc, Yolo):
                if file.suffix == kind.suffix and kind.recognises(file):
                    return shlex.quote(str(file.with_stem("*")))
    return ""


def _of_folder(folder: Path, root: PathLike | None) -> Splits | None:
    if (description := _description_in(folder)) and _holds_labels(folder):
        return _of_description(description)
    inside = _child(folder, re.compile("labels|annotations", re.IGNORECASE))
    labels = inside if inside and _child(folder, IMAGE_FOLDERS) else folder
    if not (_label_folder(labels) or CORRECTED in labels.name):
        return None
    kind = next((each for each in (Voc, Yolo) if _holds(each, labels)), None)
    if kind is None or (labels == folder and _has_images(folder)):
        return None
    pictures = Path(root) if root and labels == folder else _pictures_for(labels)
    if pictures is None:
        raise TauProbeError(
            f"{labels} has no images/ beside it. Give their folder as {argument('root')}."
        )
    if names := split_folders(each.name for each in labels.iterdir() if each.is_dir()):
        return {name: [_sidecars(kind, labels / name, pictures / name)] for name in names}
    whole = _sidecars(kind, labels, pictures)
    lists = {name: labels.parent / "ImageSets" / "Main" / f"{name}.txt" for name in _SPLITS}
    listed = {name: _lines(file) for name, file in lists.items() if file.is_file()}
    return {name: [replace(whole, only=set(each))] for name, each in listed.items()} or {
        "": [whole]
    }


def _holds_labels(root: Path) -> bool:
    """A set of class folders can have a description too."""
    return any(_holds(Yolo, each) for each in (*root.glob("labels"), *root.glob("*/labels")))


def _has_images(folder: Path) -> bool:
    return next(walk(str(folder), Counter()), None) is not None


def _holds(kind: type[Voc | Yolo], folder: Path) -> bool:
    return any(map(kind.recognises, islice(annotation_files(folder, kind.suffix), _FILES_TRIED)))


def _child(folder: Path, pattern: re.Pattern[str]) -> Path | None:
    with suppress(OSError):
        names = [name for name in os.listdir(folder) if pattern.fullmatch(name)]
        return next((folder / name for name in sorted(names) if (folder / name).is_dir()), None)
    return None


def _ancestors(folder: Path) -> list[Path]:
    """Itself first. They are relative if it is, so that the rows' paths are too."""
    return [Path(os.path.normpath(folder.joinpath(*[".."] * up))) for up in range(_LEVELS + 1)]


def _label_folder(folder: Path) -> Path | None:
    """`labels`, for itself or for `labels/train`."""
    near = _ancestors(folder)[:2]
    return next((each for each in near if _LABEL_FOLDERS.fullmatch(each.resolve().name)), None)


def _pictures_for(folder: Path) -> Path | None:
    """`images/train` for `labels/train`, and `photos` for `photos.corrected`."""
    if (labels := _label_folder(folder)) is None:
        source = folder.with_name(folder.name.partition(CORRECTED)[0]) if folder.name else folder
        return source if source.is_dir() else None
    images = _child(_ancestors(labels)[1], IMAGE_FOLDERS)
    return images and images / os.path.relpath(folder, labels)


def _sidecars(
    kind: type[Voc | Yolo], folder: Path, pictures: Path, described: dict[str, Any] | None = None
) -> Voc | Yolo:
    original = _label_folder(folder) or folder
    if kind is Voc:
        return Voc(folder, pictures, original)
    described = described or _described_near(folder)
    names = described.get("names") or {}
    try:
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        by_number = {int(number): str(name) for number, name in pairs}
    except ValueError as error:
        raise TauProbeError(f"The `names` for {folder} must be a list, or by number.") from error
    return Yolo(folder, pictures, original, None, by_number, "kpt_shape" in described)


def _described_near(folder: Path) -> dict[str, Any]:
    """The nearest list of class names, and the rest of the nearest description."""
    names: dict[str, Any] = {}
    for above in _ancestors(folder):
        if description := _description_in(above):
            return _yaml(description) | names
        if not names and (files := [above / n for n in NAME_FILES if (above / n).is_file()]):
            names = {"names": _lines(files[0])}
    return names


def _description_in(folder: Path) -> Path | None:
    for file in (folder / name for name in _DESCRIPTIONS):
        with suppress(TauProbeError):  # Other programs' files have these names too.
            if os.path.isfile(file) and "names" in _yaml(file):
                return file
    return None


def _of_description(file: Path) -> Splits:
    described, splits = _yaml(file), Splits()
    for name in _SPLITS:
        entries = described.get(name) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            if (found := _located(str(entry), file.parent, str(described.get("path", "")))) is None:
                require(name == "test" or entry == "null", f"{file}: {entry} does not exist.")
                continue
            for pictures, only in _image_folders(found).items():
                part = _sidecars(Yolo, _labels_for(pictures), pictures, described)
                splits.setdefault(name, []).append(replace(part, only=only))
    require(splits, f"{file} is not a YOLO data set: it has no `train`, `val` or `test`.")
    return splits


def _located(entry: str, folder: Path, top: str) -> Path | None:
    """`top` may be a folder of another machine, and Roboflow starts each entry with `../`."""
    entry = entry.replace("\\", "/")
    tails = [Path(*Path(entry).parts[-count:]) for count in (2, 3, 1)] if entry else []
    tried = [folder / entry.removeprefix("../"), folder / entry, *(folder / each for each in tails)]
    if top:
        tried = [folder / top / entry, Path(top, entry), *tried]
    return next((Path(os.path.normpath(each)) for each in tried if each.exists()), None)


def _image_folders(entry: Path) -> dict[Path, set[str] | None]:
    """A folder, or a text file that lists images. For that, the listed ones in each folder."""
    if entry.is_dir():
        return {_child(entry, IMAGE_FOLDERS) or entry: None}
    listed: dict[str, set[str]] = defaultdict(set)
    for line in _lines(entry):
        folder, _, name = line.replace("\\", "/").rpartition("/")
        listed[folder].add(os.path.splitext(name)[0])
    found: dict[Path, set[str] | None] = {}
    for folder, stems in listed.items():
        pictures = _located(folder, entry.parent, "")
        if pictures is None:
            raise TauProbeError(f"{entry} lists images in {folder}, which does not exist.")
        found[pictures] = stems
    return found


def _labels_for(pictures: Path) -> Path:
    """The last `images` of the path becomes `labels`. With none, they share a folder."""
    return Path(re.sub(r"(.*)(^|/)images(/|$)", r"\1\2labels\3", pictures.as_posix()))


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in read_text(file).splitlines() if line.strip()]


def _yaml(file: Path) -> dict[str, Any]:
    import yaml

    try:  # This loader builds no objects, and leaves a class named `no` or `1.0` as it is.
        stored = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise TauProbeError(f"Cannot read {file} as YAML: {brief(error)}.") from error
    return stored if isinstance(stored, dict) else {}
