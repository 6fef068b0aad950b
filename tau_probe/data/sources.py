"""DATA and POOL: folders, tables, archives, URLs and in-memory images, as one stream of items."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike
from tau_probe.core.spellings import SAVE_AS_UTF8, Spellings, is_text
from . import public_sets
from .archives import image_column, read_archive
from .fetch import with_members
from .folders import has_image_suffix, walk
from .items import Item, is_archive, is_url, split_member
from .labels import check_class_folders
from .memory import IN_MEMORY, memory_items
from .remote import walk_url
from .table_paths import locate
from .table_reader import TABLE_SUFFIXES, read_table
from .table_writer import holds_predictions

_ROWS_PER_ARCHIVE_PASS = 1024
_NOT_LABEL_COLUMNS = {"", "path", "picked", "error"}


class Source:
    """The images that `data` names, in a stable order.

    With `labelled`, items carry labels and mistakes in them are errors. Without it, folder names
    and label columns are never looked at.
    """

    def __init__(self, data: Any, *, labelled: bool, root: PathLike | None = None) -> None:
        self._data = data
        self._labelled = labelled
        self._root = root
        self.passed_over: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Item]:
        self.passed_over = Counter()
        for entry in entries(self._data):
            for item in self._items(entry):
                yield item if self._labelled or item.label is None else replace(item, label=None)

    def count(self) -> int | None:
        """How many items there are, if that is cheap to learn. It also finds mistakes early."""
        if isinstance(self._data, Iterator):
            return None
        total = 0
        for entry in entries(self._data):
            if not isinstance(entry, str):
                total += len(entry) if getattr(entry, "ndim", 0) == 4 else 1
            elif is_url(entry):
                return None
            else:
                for item in self.files(entry):
                    if is_archive(item.path):
                        return None
                    total += 1
        return total

    def files(self, path: str) -> Iterator[Item]:
        """The images and unopened archives that one path names."""
        if is_url(path) and not split_member(path)[1]:
            return self._checked(path, walk_url(path, self.passed_over))
        if os.path.isdir(path):
            return self._checked(path, walk(path, self.passed_over))
        if not is_url(path) and not os.path.lexists(split_member(path)[0]):
            # In a list of images, a missing one is a row like any other unreadable one.
            alone = isinstance(self._data, str | os.PathLike)
            if alone or not has_image_suffix(path):
                raise TauProbeError(f"{path} does not exist.")
        if is_table(path):
            return table_items(path, labelled=self._labelled, root=self._root)
        if path.lower().endswith((".xls", ".ods", ".numbers", ".json")):
            raise TauProbeError(f"{path}: tables must be one of {', '.join(TABLE_SUFFIXES)}.")
        return iter([Item(path)])

    def _items(self, entry: Any) -> Iterator[Item]:
        if isinstance(entry, Item):
            return self._opened(iter([entry]))
        return self._opened(self.files(entry)) if isinstance(entry, str) else memory_items(entry)

    def _opened(self, files: Iterator[Item]) -> Iterator[Item]:
        for item in files:
            if is_archive(item.path) and item.content is None:
                inside = read_archive(item.path, self.passed_over)
                for member in self._checked(item.path, inside):
                    yield replace(member, label=member.label or item.label)
            elif item.content is None and split_member(item.path)[1]:
                yield from with_members([item, *islice(files, _ROWS_PER_ARCHIVE_PASS)])
            else:
                yield item

    def _checked(self, folder: str, items: Iterator[Item]) -> Iterator[Item]:
        if not self._labelled:
            yield from items
            return
        spell, classes, loose = Spellings(), set(), None
        for item in items:
            label = spell(item.label, os.path.dirname(item.path))
            if label:
                classes.add(label)
            elif not (is_archive(item.path) or item.error or split_member(item.path)[1]):
                loose = loose or item.path
            yield replace(item, label=label)
        check_class_folders(folder, classes, loose)


def entries(data: Any) -> Iterator[Any]:
    """Flatten one or many inputs. Paths come out as strings."""
    if isinstance(data, str) and data.startswith(public_sets.SCHEME):
        yield public_sets.local_copy(data)
    elif isinstance(data, str | os.PathLike):
        yield os.fspath(data)
    elif getattr(getattr(data, "dtype", None), "kind", "") in ("U", "O"):  # an array of paths
        yield from entries(list(data))
    elif isinstance(data, (*IN_MEMORY, Item)) or hasattr(data, "features"):
        yield data
    elif isinstance(data, Iterable):
        for entry in data:
            yield from entries(entry)
    else:
        raise TauProbeError(
            f"Images must be paths, bytes, PIL images or uint8 arrays, not {type(data).__name__}."
        )


def is_table(path: str) -> bool:
    if not path.lower().endswith(".parquet"):
        return path.lower().endswith(TABLE_SUFFIXES)
    import pyarrow.parquet as pq

    try:
        return image_column(pq.read_schema(path)) is None
    except (OSError, ValueError):
        return True  # The table reader says what is wrong with it.


def table_items(table: PathLike, *, labelled: bool, root: PathLike | None = None) -> Iterator[Item]:
    folder = Path(table).parent if root is None else root
    spell = Spellings()
    labelled_at: dict[str, tuple[str, int]] = {}
    for index, (line, row) in enumerate(read_table(table)):
        where = f"{table}, line {line}"
        if not row["path"].strip():
            raise TauProbeError(f"{where}: the path is empty.")
        path = locate(row["path"], folder)
        if not is_text(path) and not os.path.lexists(split_member(path)[0]):
            raise TauProbeError(f"{where} {SAVE_AS_UTF8}.")
        if not labelled:
            yield Item(path)
            continue
        if index == 0:
            _warn_of_doubtful_labels(table, row)
        if label := spell(row.get("label"), where):
            first, first_line = labelled_at.setdefault(path, (label, line))
            if first != label:
                raise TauProbeError(
                    f"{table}: {row['path']} is labelled {first!r} on line {first_line} and "
                    f"{label!r} on line {line}. Keep one."
                )
            # A skipped row would drop a label, and the usual cause is a typo or a moved table.
            if not is_url(path) and not os.path.lexists(split_member(path)[0]):
                raise TauProbeError(
                    f"{where}: {path} does not exist. Paths are relative to the table's folder, "
                    "or to --root."
                )
        yield Item(path, label, row.get("picked", "").strip())


def _warn_of_doubtful_labels(table: PathLike, row: dict[str, str]) -> None:
    if holds_predictions(row):
        warn(f"{table} is a table of scores: its labels are a probe's predictions.")
    elif "label" not in row and (others := sorted(set(row) - _NOT_LABEL_COLUMNS)):
        warn(
            f"{table} has no `label` column, so its images count as unlabelled. If one of "
            f"{', '.join(others)} holds the labels, rename it."
        )
