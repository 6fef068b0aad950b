"""The label table: its rows, read and changed under a lock."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, expanded, replacing
from tau_probe.core.rows import METADATA, TABLE_COLUMNS, Row, metadata_table
from tau_probe.core.spellings import SAVE_AS_UTF8, Spellings, is_text
from tau_probe.data.items import absolute
from tau_probe.data.tables.items import is_taken_out, recorded_hash, table_metadata
from tau_probe.data.tables.paths import PathWriter, locate
from tau_probe.data.tables.reader import read_table
from tau_probe.data.tables.writer import (
    check_table_output,
    holds_findings,
    holds_predictions,
    write_table,
)
from .table_edits import Cells, TableEdit, editor_for

# A table gains any other column only when a row has a value for it.
_REQUIRED = tuple(name for name in TABLE_COLUMNS if name not in METADATA)
_WAIT = 120.0  # seconds, for another writer; a merge holds the lock while it hashes the images
_ANY_WRITE_BIT = 0o222


@dataclass(frozen=True, kw_only=True)
class LabelRow(Row):
    """A row of the label table. Its `path` is absolute."""

    reviewed: str = ""  # the kinds of audit finding that someone has settled
    line: int | None = field(default=None, repr=False)  # None until it is saved

    @property
    def is_taken_out(self) -> bool:
        return is_taken_out(self.label, self.reviewed)

    def cells(self) -> Cells:
        """Those of our own columns."""
        return {name: getattr(self, name) or "" for name in (*TABLE_COLUMNS, "reviewed")}


class LabelTable:
    """Only the cells that an edit changes are written. The rest stay as they were saved."""

    def __init__(self, path: PathLike, root: PathLike | None = None) -> None:
        self.path = expanded(path)
        self.folder = self.path.parent if root is None else expanded(root)

    def check_writable(self) -> None:
        check_table_output(self.path, may_hold_labels=True)
        self._check_not_read_only()

    def beside(self, suffix: str) -> Path:
        """A hidden file that belongs to this table."""
        return self.path.with_name(f".{self.path.name}.{suffix}")

    def stamp(self) -> tuple[int, ...]:
        """It changes whenever the table is saved, and costs far less than reading it."""
        with suppress(OSError):
            found = self.path.stat()
            return found.st_ino, found.st_mtime_ns, found.st_size
        return ()

    def reserved(self) -> AbstractContextManager[None]:
        """For one labelling page. A second would ask about the same images."""
        self.check_writable()
        return self._locked(
            "page.lock",
            0,
            f"Another `tau-probe label` is running on {self.path}. Use its page, or stop it. To "
            f"label side by side, give this one another {argument('out')}, and join the two "
            "tables with `tau-probe labels`.",
        )

    def rows(self, spell: Spellings | None = None) -> list[LabelRow]:
        spell, rows = spell or Spellings(), []
        headings: dict[str, str] = {}
        for line, cells in read_table(self.path, headings=headings) if self._exists() else []:
            where = f"{self.path}, line {line}"
            if holds_predictions(cells) or holds_findings(cells):
                raise TauProbeError(
                    f"{self.path} is a table of scores or issues, not labels. Choose another "
                    f"{argument('out')}."
                )
            if not all(is_text(cell) for name, cell in cells.items() if name != "path"):
                raise TauProbeError(f"{where} {SAVE_AS_UTF8}.")
            if not cells["path"].strip():
                raise TauProbeError(f"{where}: the path is empty.")
            row = LabelRow(
                absolute(locate(cells["path"], self.folder)),
                label=spell(cells.get("label"), where),
                picked=cells.get("picked", "").strip(),
                hash=recorded_hash(cells.get("hash", "")),
                **table_metadata(cells, headings),
                reviewed=cells.get("reviewed", ""),
                line=line,
            )
            rows.append(row)
        return rows

    @contextmanager
    def editing(
        self, spell: Spellings | None = None, wait: float = _WAIT
    ) -> Iterator[list[LabelRow]]:
        """Replace, add or remove rows in the list. It is saved atomically when the block ends."""
        busy = f"{self.path} is locked by another program, so nothing was saved. Try again."
        # Two writers at once would each save the table without the other's labels.
        with self._locked("lock", wait, busy):
            rows = self.rows(spell)
            before = {row.line: row for row in rows if row.line is not None}
            yield rows
            check = Spellings()  # A table with one class in two cases could not be read again.
            for label in dict.fromkeys(row.label for row in rows):
                check(label, str(self.path))
            self._save(rows, before)

    @contextmanager
    def _locked(self, suffix: str, wait: float, refusal: str) -> Iterator[None]:
        from filelock import FileLock, Timeout

        lock = FileLock(self.beside(suffix), timeout=wait)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise TauProbeError(refusal) from None
        except OSError as error:
            raise TauProbeError(f"Cannot write {self.path}: {brief(error)}.") from error
        try:
            yield
        finally:
            lock.release()

    def _check_not_read_only(self) -> None:
        """Saving puts a new file in its place, which the old one's permissions would not stop."""
        if self.path.exists() and not (
            self.path.stat().st_mode & _ANY_WRITE_BIT and os.access(self.path, os.W_OK)
        ):
            raise TauProbeError(
                f"{self.path} is read-only, so nothing was saved. Make it writable, or choose "
                f"another {argument('out')}."
            )

    def _exists(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _save(self, rows: list[LabelRow], before: dict[int, LabelRow]) -> None:
        """`before` holds the rows that were read, by line."""
        if not self._exists():
            if rows:
                self._check_not_read_only()
                self._create(rows)
            return
        relative = PathWriter(self.folder)

        def differing(row: LabelRow, earlier: LabelRow) -> Cells:
            old, new = earlier.cells() | earlier.user_cells(), row.cells() | row.user_cells()
            cells = {k: new.get(k, "") for k in new | old if new.get(k, "") != old.get(k, "")}
            if "path" in cells:
                cells["path"] = relative(row.path)
            return cells

        removed = before.keys() - {row.line for row in rows}
        changed: dict[int, Cells | None] = dict.fromkeys(removed, None)
        added = []
        for row in rows:
            if row.line is None:
                added.append(dict.fromkeys(_REQUIRED, "") | differing(row, LabelRow()))
            elif row != before[row.line] and (cells := differing(row, before[row.line])):
                changed[row.line] = cells
        if changed or added:
            self._check_not_read_only()
            with replacing(self.path) as scratch:
                editor_for(self.path)(self.path, TableEdit(changed, added), scratch)
                with suppress(OSError):  # Some file systems have no permissions.
                    shutil.copymode(self.path, scratch)

    def _create(self, rows: list[LabelRow]) -> None:
        headings, cells = metadata_table(rows)
        if any(row.reviewed for row in rows):
            headings.append("reviewed")
        records = (row.cells() | own for row, own in zip(rows, cells, strict=True))
        write_table(self.path, dict.fromkeys([*_REQUIRED, *headings], str), records, self.folder)


def find_row(rows: list[LabelRow], candidates: Iterable[int], image: Row) -> int | None:
    """The place of the row about `image`, among `candidates`; a labelled one is preferred.

    Where both have a hash, the hash decides. Otherwise the path does.
    """

    def is_about_image(row: LabelRow) -> bool:
        return row.hash == image.hash if row.hash and image.hash else row.path == image.path

    found = [place for place in candidates if is_about_image(rows[place])]
    return min(found, key=lambda p: (not rows[p].label, rows[p].path != image.path), default=None)
