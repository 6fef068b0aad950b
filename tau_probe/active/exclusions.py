"""The images that `--exclude` lists, by path and by content."""

import os
from dataclasses import dataclass, field
from typing import Any

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import some, warn
from tau_probe.core.files import PathLike
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import absolute
from tau_probe.data.sources import Source, entries, is_table
from tau_probe.data.table_paths import locate
from tau_probe.data.table_reader import read_table


@dataclass
class Exclusions:
    """Each key maps to the junk label, or to None."""

    paths: dict[str, str | None] = field(default_factory=dict)
    hashes: dict[str, str | None] = field(default_factory=dict)
    unidentified: set[str] = field(default_factory=set)  # paths whose content is unknown

    @classmethod
    def read(cls, listed: Any, root: PathLike | None) -> "Exclusions":
        found = cls()
        for entry in entries([] if listed is None else listed):
            items = list(Source(entry, labelled=False, root=root))
            rows = {}
            if isinstance(entry, str) and os.path.isfile(entry) and is_table(entry):
                folder = os.path.dirname(entry) if root is None else root
                rows = {locate(row["path"], folder): row for _, row in read_table(entry)}
            for item in items:
                row, path = rows.get(item.path, {}), absolute(item.path)
                label = JUNK if row.get("label", "").strip() == JUNK else None
                hashes = list(filter(None, (hash_or_empty(item), row.get("hash", "").strip())))
                for table, keys in ((found.paths, filter(None, [path])), (found.hashes, hashes)):
                    table.update({key: table.get(key) or label for key in keys})
                if not hashes:
                    found.unidentified.add(path)
        return found

    def match(self, path: str, content: str) -> tuple[bool, str | None]:
        """Whether the image is excluded, and its label if it is junk."""
        path = absolute(path) if self.paths else ""
        self.unidentified.discard(path)
        is_listed = path in self.paths or content in self.hashes
        return is_listed, self.paths.get(path) or self.hashes.get(content)

    def warn_of_unmatched(self) -> None:
        if self.unidentified:
            warn(
                f"{len(self.unidentified):,} excluded images are missing and have no `hash`, so a "
                f"renamed copy could be offered: {some(sorted(self.unidentified))}."
            )
