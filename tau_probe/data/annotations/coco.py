"""COCO JSON: a data set, or a detector's list of results."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief, require, some
from tau_probe.core.files import PathLike
from tau_probe.core.labels import cell_text, normalise_label
from tau_probe.data.boxes import GivenBox, around, declared_size, numbers
from tau_probe.data.folders import has_image_suffix
from tau_probe.data.tables.paths import locate
from .base import CORRECTED, AnnotatedImage, Changes, read_file

CROWD = "crowd box"
_NAMES_TRIED = 200  # enough to tell which folder holds the images


class Coco:
    """`listing` is the data set whose image ids a list of results uses."""

    def __init__(self, path: str, root: PathLike | None, listing: str = "") -> None:
        self.original, self._root, self._listing = Path(path), root, listing

    def images(self, passed_over: Counter[str]) -> Iterator[AnnotatedImage]:
        stored, source = _load(self.original), str(self.original)
        with _expecting_coco(self.original):
            is_predicted = isinstance(stored, list)
            listed, home = self._listed_for(stored) if is_predicted else (stored, self.original)
            names = {_id(each["id"]): each["name"] for each in listed.get("categories") or []}
            by_id = {_id(each["id"]): each for each in listed["images"]}
            require(len(by_id) == len(listed["images"]), f"{home}: two images have one id.")
            boxes = defaultdict(list)
            for key, entry in _keyed(stored):
                if entry.get("iscrowd") in (1, "1"):  # It holds many objects, and not one.
                    passed_over[CROWD] += 1
                    continue
                image = _id(entry["image_id"])
                boxes[image].append(_box(key, entry, None if is_predicted else names))
            for image in boxes.keys() - by_id.keys():
                problem = (
                    f"annotation {boxes[image][0].id} is of image {image}, which is not listed"
                )
                yield AnnotatedImage(source, source, problem=problem)
            paths = _image_paths(home, [each["file_name"] for each in by_id.values()], self._root)
            for path, (image, about) in sorted(zip(paths, by_id.items(), strict=True), key=_first):
                declared = declared_size(about.get("width"), about.get("height"))
                yield AnnotatedImage(path, source, boxes[image], declared, "", is_predicted)

    def _listed_for(self, results: list[Any]) -> tuple[dict[str, Any], Path]:
        """The images that results are about, and the file that their names start from."""
        ids = {_id(each["image_id"]) for each in results}
        if self._listing:
            home = Path(locate(self._listing, ""))
            home = home if home.exists() else self.original.parent / self._listing
            return _load(home), home
        if all("file_name" in each for each in results):
            names = {_id(each["image_id"]): each["file_name"] for each in results}
        else:
            folder = Path(self._root or self.original.parent)
            if beside := _listings_of(ids, {self.original.parent, folder}):
                require(
                    len(beside) == 1,
                    f"The image ids of {self.original} could be those of "
                    f"{some([*map(str, beside)])}. Say which: {self.original}::{min(beside)}.",
                )
                return beside.popitem()[::-1]
            # Ultralytics takes an image's name for its id, as a number if it is one.
            files = filter(has_image_suffix, sorted(os.listdir(folder)))
            names = {_id(Path(name).stem): name for name in files}
            require(
                ids <= names.keys(),
                f"{self.original} gives its images by id alone. Name the COCO file that lists "
                f"them, as in {self.original}::instances_val.json, or if the ids are the images' "
                f"names, their folder as {argument('root')}.",
            )
        return {"images": [{"id": key, "file_name": names[key]} for key in ids]}, self.original

    def write_corrected(self, changes: Changes, out: Path) -> None:
        stored, own = _load(self.original), changes[str(self.original)]
        categories, kept = stored["categories"], []
        ids: dict[str | None, Any] = {}
        # Roboflow's parent category can have the name of a real one, so those in use come last.
        used = {_id(each["category_id"]) for each in stored["annotations"]}
        for each in sorted(categories, key=lambda each: _id(each["id"]) in used):
            ids[normalise_label(each["name"])] = each["id"]
        for key, entry in _keyed(stored):
            if key in own:
                if (label := own[key]) is None:
                    continue
                if label not in ids:
                    whole = [int(i) for each in categories if (i := _id(each["id"])).isdigit()]
                    ids[label] = max(whole, default=0) + 1
                    categories.append({"id": ids[label], "name": label})
                entry["category_id"] = ids[label]
            kept.append(entry)
        stored["annotations"] = kept
        # With the same indent, a diff shows the changes alone.
        second_line = b"".join(read_file(self.original).split(b"\n", 2)[1:2]).rstrip()
        indent = second_line[: -len(second_line.lstrip())].decode() if second_line else None
        out.write_text(json.dumps(stored, indent=indent), encoding="utf-8")


def _load(path: Path) -> Any:
    try:
        return json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise TauProbeError(f"Cannot read {path} as JSON: {brief(error)}.") from error


@contextmanager
def _expecting_coco(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        lacks = f": it lacks {error}" if isinstance(error, KeyError) else ""
        raise TauProbeError(
            f"{path} is not COCO's JSON{lacks}. For a table, use CSV or JSON Lines (.jsonl)."
        ) from error


def _id(value: object) -> str:
    """7, 7.0, "7" and "007" are one id."""
    text = cell_text(value)
    return (text.lstrip("0") or "0") if text.isdigit() else text


def _first(pair: tuple[str, Any]) -> str:
    return pair[0]


def _keyed(stored: Any) -> Iterator[tuple[str, Any]]:
    """Each box with its id. Where ids are missing or repeated, its place from 0 serves."""
    entries = stored if isinstance(stored, list) else stored.get("annotations") or []
    keys = [cell_text(entry.get("id")) for entry in entries]
    if len(set(keys) - {""}) < len(keys):
        keys = [str(place) for place in range(len(keys))]
    return zip(keys, entries, strict=True)


def _box(key: str, entry: dict[str, Any], names: dict[str, Any] | None) -> GivenBox:
    label = None
    if names is not None:
        if (category := _id(entry.get("category_id"))) not in names:
            return GivenBox.unreadable(key, None, f"its category {category} is not listed")
        label = cell_text(names[category])
    bbox, polygons = entry.get("bbox"), entry.get("segmentation")
    try:
        if isinstance(polygons, list) and polygons and not any(bbox or ()):
            return GivenBox(key, label, around(numbers(v for part in polygons for v in part)))
        x, y, width, height = numbers(bbox if isinstance(bbox, list) else ())
    except (ValueError, TypeError):
        return GivenBox.unreadable(key, label, "its `bbox` is not four numbers")
    return GivenBox(key, label, (x, y, x + width, y + height))


def _listings_of(ids: set[str], folders: set[Path]) -> dict[Path, Any]:
    """The data sets in these folders that have all these images."""
    found = {}
    for file in {file.resolve(): file for each in folders for file in each.glob("*.json")}.values():
        with suppress(TauProbeError, KeyError, TypeError):
            stored = _load(file)
            if CORRECTED not in file.name and ids <= {_id(each["id"]) for each in stored["images"]}:
                found[file] = stored
    return found


def _image_paths(file: Path, names: list[str], root: PathLike | None) -> list[str]:
    """From `root`, or else from the usual place that holds the most of them."""
    split = file.stem.partition(CORRECTED)[0].rpartition("_")[2]  # `instances_val2017.json`
    below = (split, f"images/{split}", f"{split}/images", "images", "data", "JPEGImages")
    here, above = file.parent, Path(os.path.normpath(file.parent / ".."))
    folders = [here, *(top / name for name in below for top in (here, above)), above]
    bare = [name.replace("\\", "/").rpartition("/")[2] for name in names]
    # A path from another machine still ends in the image's name.
    options = [(folder, each) for each in (names, bare) for folder in ([root] if root else folders)]

    def found(option: tuple[PathLike, list[str]]) -> int:
        tried = option[1][:: max(len(names) // _NAMES_TRIED, 1)]
        return sum("://" in name or os.path.isfile(locate(name, option[0])) for name in tried)

    folder, spelled = best = max(options, key=found)
    require(
        not names or found(best),
        f"The images of {file}, such as {some(names, 1)}, are not {'in' if root else 'beside'} "
        f"{root or 'it'}. Give their folder as {argument('root')}.",
    )
    require(
        len(set(spelled)) == len(set(names)),
        f"{file} has images of one name in different folders, which are not here. Give the folder "
        f"that its paths start from as {argument('root')}.",
    )
    return [locate(name, folder) for name in spelled]
