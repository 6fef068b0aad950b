"""What one path names: a folder, a URL, a table, a detection set, some shards or one file."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from braceexpand import braceexpand

from tau_probe.core.errors import TauProbeError, some, warn
from tau_probe.core.files import PathLike
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.spellings import Spellings
from .annotations.detection_set import box_items
from .annotations.layouts import boxes_beside, splits_at
from .folders import has_image_suffix, walk
from .items import Item
from .layouts import UNLABELLED_FOLDERS, FolderLayout
from .remote import is_one_web_file, walk_url
from .tables.items import is_table, table_items
from .tables.reader import TABLE_SUFFIXES, NoHeaderError, read_table
from .urls import parse_given, request_url

_METADATA_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_MAX_SHARDS = 1_000_000  # a bound on memory, against a mistyped range


class FileLister:
    """Lists images and unopened archives. With `labelled`, mistakes in their labels are errors."""

    def __init__(self, labelled: bool, root: PathLike | None) -> None:
        self._labelled, self._root = labelled, root
        self.passed_over: Counter[str] = Counter()

    def of(self, ref: ImageRef, *, alone: bool) -> Iterator[Item]:
        """A missing image is an error if it is `alone`. In a list, it is a row with an error."""
        path = str(ref)
        if ref.is_archive and _BRACES.search(path) and not os.path.lexists(path):
            return (item for shard in _shards(ref) for item in self.of(shard, alone=True))
        is_part_of_file = bool(ref.member or ref.region)
        if ref.is_remote:
            if is_part_of_file or is_one_web_file(ref):
                return iter([Item.at(ref)])
            return self._with_labels(path, walk_url(path, self.passed_over))
        if not (is_part_of_file or has_image_suffix(path)) and (
            sets := splits_at(path, self._root)
        ):
            return box_items(path, sets, self.passed_over, labelled=self._labelled)
        if os.path.isdir(path):
            return self._of_folder(path)
        looks_like_image = has_image_suffix(ref.member or ref.file)
        if not os.path.lexists(ref.file) and (alone or not looks_like_image):
            raise TauProbeError(f"{path} does not exist.")
        if is_part_of_file:
            return iter([Item.at(ref)])
        if is_table(path):
            return table_items(
                path, labelled=self._labelled, root=self._root, passed_over=self.passed_over
            )
        if path.lower().endswith((".xls", ".ods", ".numbers")):
            raise TauProbeError(f"{path}: tables must be one of {', '.join(TABLE_SUFFIXES)}.")
        return iter([Item(path)])

    def _of_folder(self, folder: str) -> Iterator[Item]:
        if boxes := boxes_beside(folder):
            warn(f"{folder} is read as whole images. For its boxes, pass {boxes}.")
        items = walk(folder, self.passed_over, labelled=self._labelled)
        if self._labelled and (metadata := _labelling_metadata(folder)):
            return _labelled_by(metadata, items)
        if tables := _metadata_tables(folder):
            items = _described_by(tables[0], items)
        start = len(os.path.join(folder, ""))
        found = ((item, item.path[start:].replace(os.sep, "/")) for item in items)
        return self._with_labels(folder, found)

    def _with_labels(self, root: str, found: Iterable[tuple[Item, str]]) -> Iterator[Item]:
        """Check or drop the labels that folders gave. Each item comes with its path in `root`."""
        if not self._labelled:
            yield from (_labelled(item, None) for item, _ in found)
            return
        spell, layout = Spellings(), FolderLayout(root.partition("*")[0])
        for item, relative in found:
            if item.is_archive:
                layout.add_archive(relative)
            else:
                layout.add_image(relative)
            label = None if item.label in UNLABELLED_FOLDERS else item.label
            yield _labelled(item, spell(label, os.path.dirname(item.path)))
        layout.check()


def _labelled(item: Item, label: str | None) -> Item:
    return item if item.label == label else replace(item, label=label)  # A copy is slow.


def _shards(pattern: ImageRef) -> list[ImageRef]:
    try:
        paths = list(islice(braceexpand(request_url(pattern), escape=False), _MAX_SHARDS + 1))
    except ValueError as error:
        raise TauProbeError(f"{pattern} does not exist, and its braces do not pair up.") from error
    if len(paths) > _MAX_SHARDS:
        raise TauProbeError(f"{pattern} is over the limit of {_MAX_SHARDS:,} shards.")
    if paths == [request_url(pattern)]:
        raise TauProbeError(f"{pattern} does not exist.")
    return list(map(parse_given, paths))


def _metadata_tables(folder: str) -> list[str]:
    return list(filter(os.path.isfile, (os.path.join(folder, name) for name in _METADATA_TABLES)))


def _described_by(metadata: str, items: Iterable[Item]) -> Iterator[Item]:
    """With the groups and other columns that the table gives, where no labels come from it."""
    rows = {}
    with suppress(TauProbeError):  # A fault in it must not stop the images from being scored.
        listed = table_items(metadata, labelled=False)
        rows = {os.path.normpath(row.path): row for row in listed if row.metadata()}
    for item in items:
        row = rows.get(os.path.normpath(item.path))
        yield item if row is None else item.with_metadata_from(row)


def _labelling_metadata(folder: str) -> str | None:
    """Hugging Face's table of an image folder, if it has one and that holds labels."""
    for table in _metadata_tables(folder):
        try:
            if any(row.get("label", "").strip() for _, row in read_table(table, ("file_name",))):
                return table
        except NoHeaderError as problem:
            warn(f"No labels are taken from {table}. {problem}")
    return None


def _labelled_by(metadata: str, items: Iterable[Item]) -> Iterator[Item]:
    rows = {os.path.normpath(row.path): row for row in table_items(metadata, labelled=True)}
    by_page = {row.ref.file for row in rows.values() if row.ref.frame is not None}
    unlisted = []
    for item in items:
        if (row := rows.pop(os.path.normpath(item.path), None)) is not None:
            yield replace(row, path=item.path)
        elif item.path != metadata and os.path.normpath(item.path) not in by_page:
            unlisted.append(item.path)
            yield replace(item, label=None)
    yield from rows.values()
    if unlisted:
        warn(f"{metadata} does not list {some(unlisted)}, which count as unlabelled.")
