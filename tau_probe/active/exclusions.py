"""The images that `select` must not offer: by content where that is known, else by path."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import require, some, warn
from tau_probe.core.files import PathLike
from tau_probe.core.image_ref import SEPARATOR, ImageRef
from tau_probe.core.rows import Row
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.input_types import Images
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source, entries
from tau_probe.data.stacks import with_pages
from tau_probe.data.tables.items import is_table, recorded_hash
from tau_probe.data.tables.paths import locate
from tau_probe.data.tables.reader import read_table


@dataclass
class Exclusions:
    """Each dict maps an excluded image to the junk label if it has that, and otherwise to None."""

    paths: dict[str, str | None] = field(default_factory=dict)
    hashes: dict[str, str | None] = field(default_factory=dict)
    # The paths of rows that have a hash. They count only in a pool that has no hashes.
    hashed_paths: dict[str, str | None] = field(default_factory=dict)
    unidentified: set[str] = field(default_factory=set)  # paths whose content is unknown

    @classmethod
    def read(cls, listed: Images | None, root: PathLike | None, fps: float | None) -> "Exclusions":
        found = cls()
        for entry in entries([] if listed is None else listed):
            if isinstance(entry, str) and os.path.isfile(entry) and is_table(entry):
                found.add(_rows(entry, os.path.dirname(entry) if root is None else root))
            else:
                for item in Source(entry, labelled=False, root=root, fps=fps):
                    found._exclude(absolute(item.path), hash_or_empty(item), None)
        return found

    def add(self, rows: Iterable[Row]) -> None:
        """A recorded hash decides: after a renumbering, the row's path is another image's."""
        unhashed: dict[str, str | None] = {}
        for row in with_pages(Item(**row.values()) for row in rows):
            label = JUNK if row.label == JUNK else None
            if row.hash:
                self.hashes[row.hash] = self.hashes.get(row.hash) or label
                self.hashed_paths[row.path] = self.hashed_paths.get(row.path) or label
            else:
                unhashed[row.path] = unhashed.get(row.path) or label
        for item in Source([Item(path) for path in unhashed], labelled=False):
            self._exclude(item.path, hash_or_empty(item), unhashed.get(item.path))

    def match(self, path: str, identity: str, *, hashed: bool) -> tuple[bool, str | None]:
        """Whether the image is excluded, and its label if it is junk."""
        path = absolute(path) if self.paths or self.hashed_paths else ""
        self.unidentified.discard(path)
        keys = [(self.hashes, identity), (self.paths, path)]
        if not hashed:
            keys.append((self.hashed_paths, path))
        labels = [table[key] for table, key in keys if key and key in table]
        return bool(labels) or self._holds(path), JUNK if JUNK in labels else None

    def _holds(self, path: str) -> bool:
        """Whether it is a box of an excluded image, or a frame of an excluded video."""
        if SEPARATOR not in path:
            return False
        ref = ImageRef.parse(path)
        wholes = {str(ref.without_box()), str(ref.without_region())} - {path}
        self.unidentified -= wholes
        return any(whole in self.paths or whole in self.hashed_paths for whole in wholes)

    def warn_of_unmatched(self) -> None:
        if self.unidentified:
            warn(
                f"{len(self.unidentified):,} excluded images are missing and have no `hash`, so a "
                f"renamed copy could be offered: {some(sorted(self.unidentified))}."
            )

    def _exclude(self, path: str, content: str, label: str | None) -> None:
        for table, key in ((self.paths, path), (self.hashes, content)):
            if key:
                table[key] = table.get(key) or label
        if not content:
            self.unidentified.add(path)


def _rows(table: str, folder: PathLike) -> Iterable[Row]:
    for line, cells in read_table(table):
        name, content = cells["path"], recorded_hash(cells.get("hash", ""))
        require(name.strip() or content, f"{table}, line {line}: the path is empty.")
        path = absolute(locate(name, folder)) if name.strip() else ""
        yield Row(path, cells.get("label", "").strip(), hash=content)
