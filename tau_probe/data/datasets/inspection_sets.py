"""The layouts of industrial inspection sets: MVTec AD, MVTec LOCO AD and VisA."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tau_probe.core.errors import warn
from tau_probe.data.folders import walk
from tau_probe.data.tables.reader import read_table
from .masks import Masks, find_masks

_TESTED_ONE_IN = 10  # VisA's own share of good images, where its table of splits is missing


@dataclass(frozen=True)
class InspectionSet:
    """The paths of its images, by part."""

    train: list[str]
    good: list[str]
    defective: list[str]
    mask_folder: Path

    def masks(self) -> Masks:
        return find_masks(self.mask_folder, self.defective) if self.mask_folder.is_dir() else {}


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
    return InspectionSet(train, good, defective, root / "ground_truth")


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
    masks = root / "Data" / "Masks"
    return InspectionSet(train, sorted({*normal} - {*train}), defective, masks) if train else None


def _images(folder: Path) -> list[str]:
    return [item.path for item in walk(str(folder), Counter())] if folder.is_dir() else []
