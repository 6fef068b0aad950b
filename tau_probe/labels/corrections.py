"""Writing what a review corrected into a copy of a detection set's own annotation files."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import warn
from tau_probe.core.files import PathLike, file_hash, remove, replacing
from tau_probe.core.labels import normalise_label
from tau_probe.core.rows import ANNOTATION
from tau_probe.data.annotations.base import CORRECTED, Annotations
from tau_probe.data.annotations.detection_set import items_by_image
from tau_probe.data.annotations.layouts import Splits, splits_at
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import entries
from tau_probe.data.tables.box_columns import BoxColumns
from tau_probe.data.tables.items import is_table, open_table, path_column
from tau_probe.data.tables.paths import PathFinder
from .table import LabelTable
from .table_edits import TableEdit, editor_for

Labels = Mapping[str, str]  # by absolute path


@dataclass(frozen=True)
class Correction:
    """A corrected copy, and how many of its boxes have another class, or are gone."""

    path: Path
    relabelled: int
    removed: int


def write_corrections(data: Any, table: LabelTable, root: PathLike | None) -> list[Correction]:
    """A box takes the table's label. One that is junk, or an object's second box, is removed.

    Any other with no label in the table stays: without it, its object would count as background.
    """
    rows = table.rows()
    labels = {row.path: JUNK for row in rows if row.is_taken_out and "copy" in row.reviewed.split()}
    labels |= {row.path: row.label for row in rows if row.label}
    written: list[Correction] = []
    for path in (entry for entry in entries(data) if isinstance(entry, str)):
        if splits := splits_at(path, root):
            written += _of_annotations(splits, labels)
        elif os.path.isfile(path) and is_table(path):
            written += _of_table(Path(path), labels, root)
    return written


def _new_label(item: Item, old: str | None, labels: Labels) -> str | None:
    label = None if item.error else labels.get(absolute(item.path))
    return None if label == normalise_label(old) else label


def _of_annotations(splits: Splits, labels: Labels) -> Iterator[Correction]:
    copies: dict[Path, tuple[Annotations, dict[str, dict[str, str | None]]]] = {}
    for part in (part for parts in splits.values() for part in parts):
        for image, items in items_by_image(part, Counter()):
            for item in [] if image.is_predicted else items:
                if label := _new_label(item, item.label, labels):
                    _, changes = copies.setdefault(part.original, (part, defaultdict(dict)))
                    key = item.place()[ANNOTATION]
                    changes[image.source][key] = None if label == JUNK else label
    for original, (part, changes) in copies.items():
        new = [label for own in changes.values() for label in own.values()]
        path = _beside(original, partial(part.write_corrected, changes))
        yield Correction(path, len(new) - new.count(None), new.count(None))


def _of_table(table: Path, labels: Labels, root: PathLike | None) -> Iterator[Correction]:
    rows, headings = open_table(table)
    if (boxes := BoxColumns.find(str(table), rows, headings)) is None:
        return
    find, column = PathFinder(table.parent if root is None else root), path_column(headings)
    changed: dict[int, dict[str, str] | None] = {}
    for line, row in rows():
        image = Item.at(find(row[column], f"{table}, line {line}"))
        item = image if image.ref.box else boxes.item(image, row, line)
        if label := _new_label(item, row.get(boxes.label), labels):
            changed[line] = None if label == JUNK else {boxes.label: label}
    if changed and table.suffix.lower() == ".xlsx":
        warn(f"No corrected copy of {table} is written. For one, save it as CSV and review that.")
    elif changed:
        path = _beside(table, partial(editor_for(table), table, TableEdit(changed, [], (column,))))
        removed = list(changed.values()).count(None)
        yield Correction(path, len(changed) - removed, removed)


def _beside(original: Path, write: Callable[[Path], None]) -> Path:
    """`NAME.corrected`, or with a number if that holds something else. It may hold edits."""
    if original.name in ("", ".."):
        original = original.resolve()
    stem, suffix = (original.name, "") if original.is_dir() else (original.stem, original.suffix)
    marks = (CORRECTED + (f"-{number}" if number > 1 else "") for number in count(1))
    names = (original.with_name(stem + mark + suffix) for mark in marks)
    earlier = []
    while os.path.lexists(path := next(names)):
        earlier.append(path)
    with replacing(path) as scratch:
        write(scratch)
    if earlier and _content(earlier[-1]) == _content(path):
        remove(path)
        return earlier[-1]
    return path


def _content(path: Path) -> object:
    if path.is_file():
        return file_hash(path)
    return {file.relative_to(path): file_hash(file) for file in path.rglob("*") if file.is_file()}
