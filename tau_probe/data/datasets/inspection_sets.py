"""The layouts of industrial inspection sets: MVTec AD, MVTec LOCO AD and VisA."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tau_probe.core.errors import warn
from tau_probe.data.folders import walk
from tau_probe.data.tables.reader import read_table

_TESTED_ONE_IN = 10  # VisA's own share of good images, where its table of splits is missing


@dataclass(frozen=True)
class InspectionSet:
    """Image paths. `masks` lists each defective image's masks; their union marks its faults."""

    train: list[str]
    good: list[str]
    defective: list[str]
    masks: dict[str, list[str]]


def inspection_set(data: Any) -> InspectionSet | None:
    """The parts of one object's folder, such as `mvtec/bottle`. None for any other data."""
    if not isinstance(data, str | os.PathLike):
        return None
    root = Path(os.path.expanduser(data))
    if os.path.isdir(root / "train" / "good") and os.path.isdir(root / "test"):
        train = _images(root / "train" / "good")
        # With other classes beside `good`, it is an ordinary classification set.
        return _mvtec(root, train) if train and train == _images(root / "train") else None
    return _visa(root) if os.path.isdir(root / "Data" / "Images" / "Normal") else None


def training_part(data: Any) -> Any:
    """An inspection set's known-good training images, with a note. Other data is unchanged."""
    found = inspection_set(data)
    if found is None:
        return data
    warn(
        f"{data} is an inspection set, so only its {len(found.train):,} good training images, in "
        f"{os.path.dirname(found.train[0])}, are fitted on. `eval {data}` tests on the rest."
    )
    return found.train


def _mvtec(root: Path, train: list[str]) -> InspectionSet:
    good = _images(root / "test" / "good")
    defective = sorted(set(_images(root / "test")) - set(good))
    return InspectionSet(
        train, good, defective, _masks(defective, root / "test", root / "ground_truth")
    )


def _visa(root: Path) -> InspectionSet | None:
    images = root / "Data" / "Images"
    normal, defective = _images(images / "Normal"), _images(images / "Anomaly")
    tested = {os.path.basename(path) for path in normal[_TESTED_ONE_IN - 1 :: _TESTED_ONE_IN]}
    table = root.resolve().parent / "split_csv" / "1cls.csv"
    rows = [row for _, row in read_table(table, ("object",))] if table.is_file() else []
    if own := [row for row in rows if row["object"] == root.resolve().name]:
        good = (row for row in own if (row["split"], row["label"]) == ("test", "normal"))
        tested = {os.path.basename(row["image"]) for row in good}
    train = [path for path in normal if os.path.basename(path) not in tested]
    masks = _masks(defective, images, root / "Data" / "Masks")
    return InspectionSet(train, sorted({*normal} - {*train}), defective, masks) if train else None


def _masks(images: list[str], top: Path, folder: Path) -> dict[str, list[str]]:
    """`crack/007.png` has `crack/007_mask.png`, `crack/007.png`, or the files in `crack/007/`."""
    by_image: dict[Path, list[str]] = {}
    for mask in _images(folder):
        relative = Path(mask).relative_to(folder)
        for name in {relative.with_name(relative.stem.removesuffix("_mask")), relative.parent}:
            by_image.setdefault(name, []).append(mask)
    return {p: by_image.get(Path(p).relative_to(top).with_suffix(""), []) for p in images}


def _images(folder: Path) -> list[str]:
    return [item.path for item in walk(str(folder), Counter())] if folder.is_dir() else []
