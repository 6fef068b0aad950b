"""What one path names: a folder, a URL, a table, a range of shards or a single file."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from braceexpand import braceexpand

from tau_probe.core.errors import TauProbeError, some, warn
from tau_probe.core.files import PathLike
from tau_probe.core.spellings import Spellings
from .folders import has_image_suffix, walk
from .items import Item, is_archive, is_url, split_member
from .layouts import UNLABELLED_FOLDERS, Layout
from .remote import is_one_web_file, walk_url
from .tables.items import is_table, table_items
from .tables.reader import TABLE_SUFFIXES, read_table
from .urls import concealed, full_url

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_MAX_SHARDS = 1_000_000


class Files:
    """Lists images and unopened archives. With `labelled`, mistakes in their labels are errors."""

    def __init__(self, labelled: bool, root: PathLike | None) -> None:
        self._labelled, self._root = labelled, root
        self.passed_over: Counter[str] = Counter()

    def of(self, path: str, *, alone: bool) -> Iterator[Item]:
        """A missing image is an error if it is `alone`, and in a list a row like any other."""
        file, member = split_member(path)
        if is_archive(path) and _BRACES.search(path) and not os.path.lexists(path):
            return (item for shard in _shards(path) for item in self.of(shard, alone=True))
        if is_url(path):
            if member or is_one_web_file(path):
                return iter([Item(path)])
            return self._checked(path, walk_url(path, self.passed_over))
        if os.path.isdir(path):
            return self._of_folder(path)
        if not os.path.lexists(file) and (alone or not has_image_suffix(path)):
            raise TauProbeError(f"{path} does not exist.")
        if is_table(path):
            return table_items(path, labelled=self._labelled, root=self._root)
        if path.lower().endswith((".xls", ".ods", ".numbers", ".json")):
            raise TauProbeError(f"{path}: tables must be one of {', '.join(TABLE_SUFFIXES)}.")
        return iter([Item(path)])

    def _of_folder(self, folder: str) -> Iterator[Item]:
        items = walk(folder, self.passed_over)
        if self._labelled and (metadata := _labelling_metadata(folder)):
            return _labelled_by(metadata, items)
        start = len(os.path.join(folder, ""))
        return self._checked(folder, ((i, i.path[start:].replace(os.sep, "/")) for i in items))

    def _checked(self, root: str, found: Iterable[tuple[Item, str]]) -> Iterator[Item]:
        if not self._labelled:
            yield from (replace(item, label=None) for item, _ in found)
            return
        spell, layout = Spellings(), Layout(root.partition("*")[0])
        for item, relative in found:
            (layout.add_archive if is_archive(item.path) else layout.add_image)(relative)
            label = None if item.label in UNLABELLED_FOLDERS else item.label
            yield replace(item, label=spell(label, os.path.dirname(item.path)))
        layout.check()


def _shards(pattern: str) -> list[str]:
    try:
        paths = list(islice(braceexpand(full_url(pattern), escape=False), _MAX_SHARDS + 1))
    except ValueError as error:
        raise TauProbeError(f"{pattern} does not exist, and its braces do not pair up.") from error
    if len(paths) > _MAX_SHARDS:
        raise TauProbeError(f"{pattern} is over the limit of {_MAX_SHARDS:,} shards.")
    if paths == [full_url(pattern)]:
        raise TauProbeError(f"{pattern} does not exist.")
    return list(map(concealed, paths))


def _labelling_metadata(folder: str) -> str | None:
    """Hugging Face's table of an image folder, if it has one and that holds labels."""
    for table in filter(os.path.isfile, (os.path.join(folder, name) for name in _METADATA)):
        try:
            if any(row.get("label", "").strip() for _, row in read_table(table, ("file_name",))):
                return table
        except TauProbeError as problem:
            warn(f"No labels are taken from {table}. {problem}")
    return None


def _labelled_by(metadata: str, items: Iterable[Item]) -> Iterator[Item]:
    rows = {os.path.normpath(row.path): row for row in table_items(metadata, labelled=True)}
    unlisted = []
    for item in items:
        if (row := rows.pop(os.path.normpath(item.path), None)) is not None:
            yield replace(row, path=item.path)
        elif item.path != metadata:
            unlisted.append(item.path)
            yield replace(item, label=None)
    yield from rows.values()
    if unlisted:
        warn(f"{metadata} does not list {some(unlisted)}, which count as unlabelled.")
