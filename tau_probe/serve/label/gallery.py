"""The images that the page may show, and the lists in which it shows the answered ones."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tau_probe.core.errors import require
from tau_probe.core.rows import Row, Rows
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import Item
from tau_probe.labels.table import LabelRow

# What has become of an image. Each names a shelf of the gallery, as HISTORY does.
LABELLED, TAKEN_OUT, UNLABELLED, SKIPPED = "labelled", "out", "unlabelled", "skipped"
HISTORY = "history"


@dataclass(frozen=True)
class Entry:
    path: str
    status: str
    label: str | None = None


class Gallery:
    """Numbers the pool's images, and then the table's others. The browser names no path."""

    def __init__(self, pool: Rows) -> None:
        self._pool = pool
        self._others: list[Row] = []
        self._numbers = {path: number for number, path in enumerate(pool.paths)}
        self._rows: dict[str, LabelRow] = {}

    def follow(self, rows: list[LabelRow]) -> None:
        """A row about an image that another has since replaced has nothing to show."""
        self._rows = {row.path: row for row in rows if not self._is_replaced(row)}

    def number(self, path: str) -> int:
        if path not in self._numbers:
            self._others.append(Row(path, hash=self._rows[path].hash))
            self._numbers[path] = len(self._pool) + len(self._others) - 1
        return self._numbers[path]

    def image(self, number: int) -> Row:
        beyond = number - len(self._pool)
        require(number >= 0 and beyond < len(self._others), "There is no such image in the pool.")
        return self._pool.row(number) if beyond < 0 else self._others[beyond]

    def hashed(self, number: int) -> Row:
        image = self.image(number)
        return replace(image, hash=image.hash or hash_or_empty(Item(image.path)))

    def item(self, path: str) -> Item:
        return Item(path, hash=self.image(self._numbers[path]).hash)

    def entry(self, path: str) -> Entry:
        row = self._rows.get(path)
        if row and row.label:
            return Entry(path, LABELLED, row.label)
        return Entry(path, TAKEN_OUT if row and row.is_taken_out else UNLABELLED)

    def shelf(self, status: str, label: str | None) -> list[Entry]:
        """The latest rows first."""
        entries = map(self.entry, reversed(self._rows))
        return [each for each in entries if (each.status, each.label) == (status, label)]

    def history(self, latest_first: Iterable[str], skipped: set[str]) -> list[Entry]:
        """The answers of this start, and then the earlier ones that the table shows."""
        rows = reversed(self._rows.values())
        earlier = (row.path for row in rows if row.reviewed or (row.label and row.picked))
        return [
            replace(self.entry(path), status=SKIPPED) if path in skipped else self.entry(path)
            for path in dict.fromkeys([*latest_first, *earlier])
            if path in skipped or path in self._rows
        ]

    def _is_replaced(self, row: LabelRow) -> bool:
        number = self._numbers.get(row.path, len(self._pool))
        now = self._pool.hashes[number] if number < len(self._pool) else ""
        return bool(now and row.hash) and now != row.hash
