"""The page's classes in the order of their keys, which lasts from one start to the next."""

import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from pydantic import BaseModel, ValidationError

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.files import write_text
from tau_probe.core.labels import normalise_label
from tau_probe.core.spellings import Spellings
from tau_probe.data.tables.paths import portable
from tau_probe.labels.table import LabelRow, LabelTable

_LONGEST_NAME = 200  # characters; a round number
_SUFFIX = "classes.json"


class ClassList(BaseModel):
    """The table has the last word on names. This adds their order, and those with no label yet."""

    # None is the key of a class that has gone, so that the later ones keep theirs.
    slots: list[str | None] = []
    # An old name may still come from `--classes`, a probe, an audit or a stale tab.
    renamed: dict[str, str] = {}
    # One image of each class, by which to know the class when its name is edited in the table.
    examples: dict[str, str] = {}

    @classmethod
    def of(cls, table: LabelTable) -> "ClassList":
        """Without its table, or damaged, the stored list is passed over: it holds no label."""
        with suppress(OSError, ValidationError):
            if table.path.exists():
                return cls.model_validate_json(table.beside(_SUFFIX).read_bytes())
        return cls()

    def save(self, table: LabelTable) -> None:
        if table.path.exists() and self != ClassList.of(table):
            with suppress(TauProbeError):  # The answer itself is saved, and must not seem to fail.
                write_text(table.beside(_SUFFIX), self.model_dump_json())

    @property
    def names(self) -> list[str]:
        return list(filter(None, self.slots))

    def find(self, typed: str) -> str | None:
        """The class that this names, in any case."""
        name = checked_name(typed).lower()
        return next((known for known in (JUNK, *self.names) if known.lower() == name), None)

    def current(self, name: str) -> str:
        return self.renamed.get(name, name)

    def named(self, typed: str) -> str:
        """The class that has this name, or had it. Any other name adds one."""
        return self.find(typed) or self.add(self.current(checked_name(typed)))

    def add(self, typed: str) -> str:
        name = self.find(typed) or checked_name(typed)
        self._include(name)
        return name

    def start_with(self, given: Iterable[str]) -> None:
        first = dict.fromkeys(self.named(name) for name in given if name.strip())
        first.pop(JUNK, None)
        if list(islice(self.names, len(first))) != list(first):
            self.slots = [*first, *(name for name in self.names if name not in first)]

    def rename(self, old: str, new: str | None) -> None:
        """To a known class, this merges the two. None removes `old`."""
        self.slots[self.slots.index(old)] = None if new in (JUNK, *self.slots) else new
        pairs = (self.renamed | {old: old}).items()
        led = {name: new if now == old else now for name, now in pairs}
        self.renamed = {name: now for name, now in led.items() if now and name != new}

    def follow_edits(self, rows: list[LabelRow], fixed: Collection[str]) -> None:
        """Rename each class whose name another program has changed in the table."""
        labels = {row.label.lower(): row.label for row in rows if row.label}
        paths = set(self.examples.values())
        label_at = {path: row.label for row in rows if (path := portable(row.path)) in paths}
        for name in self.names:
            now = labels.get(name.lower())
            if now is None and name not in fixed:
                now = label_at.get(self.examples.get(name, ""))
            if now and now != JUNK and now.lower() not in self._others(name) and now != name:
                self.rename(name, now)

    def follow(self, rows: list[LabelRow]) -> None:
        firsts: dict[str, str] = {}
        for row in rows:
            if row.label and row.label != JUNK:
                firsts.setdefault(row.label, row.path)
        for label in firsts:
            self._include(label)
        self.examples = {label: portable(path) for label, path in firsts.items()}

    def _others(self, name: str) -> set[str]:
        return {other.lower() for other in self.names if other != name}

    def _include(self, name: str) -> None:
        self.renamed.pop(name, None)
        if name != JUNK and name not in self.slots:
            free = self.slots.index(None) if None in self.slots else len(self.slots)
            self.slots[free : free + 1] = [name]


def checked_name(typed: str) -> str:
    name = normalise_label(typed, "The class") or ""
    require(name, "A class needs a name, and -1 means no label.")
    is_plain = not any(unicodedata.category(each) in ("Cc", "Cs") for each in typed.strip())
    require(
        is_plain and len(name) <= _LONGEST_NAME,
        f"A class name is plain text of at most {_LONGEST_NAME} characters.",
    )
    return JUNK if name.lower() == JUNK else Spellings()(name, "The class") or ""
