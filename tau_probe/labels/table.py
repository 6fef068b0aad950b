"""The label table: its rows, read and changed under a lock."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike, expanded, replacing
from tau_probe.core.rows import METADATA, TABLE_COLUMNS, Row, metadata_table
from tau_probe.core.spellings import SAVE_AS_UTF8, Spellings, is_text
from tau_probe.data.items import absolute
from tau_probe.data.tables.items import recorded_hash, table_metadata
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


@dataclass(frozen=True, kw_only=True)
class LabelRow(Row):
    """A row of the label table. Its `path` is absolute."""

    reviewed: str = ""  # the kinds of audit finding that someone has settled
    line: int | None = field(default=None, repr=False)  # None until it is saved

    def cells(self) -> Cells:
        """Those of our own columns."""
        return {name: getattr(self, name) or "" for name in (*TABLE_COLUMNS, "reviewed")}


class LabelTable:
    """Only the cells that an edit changes are written. The rest stay as they were saved."""

    def __init__(self, path: PathLike, root: PathLike | None = None) -> None:
        self.path = expanded(path)
        self._folder = self.path.parent if root is None else expanded(root)

    def check_writable(self) -> None:
        check_table_output(self.path, may_hold_labels=True)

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
                absolute(locate(cells["path"], self._folder)),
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
    def editing(self, spell: Spellings | None = None) -> Iterator[list[LabelRow]]:
        """Replace, add or remove rows in the list. It is saved atomically when the block ends."""
        from filelock import FileLock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Two writers at once would each save the table without the other's labels.
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            rows = self.rows(spell)
            before = {row.line: row for row in rows if row.line is not None}
            yield rows
            self._save(rows, before)

    def _exists(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _save(self, rows: list[LabelRow], before: dict[int, LabelRow]) -> None:
        """`before` holds the rows that were read, by line."""
        if not self._exists():
            if rows:
                self._create(rows)
            return
        relative = PathWriter(self._folder)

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
            with replacing(self.path) as scratch:
                editor_for(self.path)(self.path, TableEdit(changed, added), scratch)

    def _create(self, rows: list[LabelRow]) -> None:
        headings, cells = metadata_table(rows)
        if any(row.reviewed for row in rows):
            headings.append("reviewed")
        records = (row.cells() | own for row, own in zip(rows, cells, strict=True))
        write_table(self.path, dict.fromkeys([*_REQUIRED, *headings], str), records, self._folder)


def find_row(rows: list[LabelRow], candidates: Iterable[int], image: Row) -> int | None:
    """The place of the row about `image`, among `candidates`; a labelled one is preferred.

    Where both have a hash, the hash decides. Otherwise the path does.
    """

    def is_about_image(row: LabelRow) -> bool:
        return row.hash == image.hash if row.hash and image.hash else row.path == image.path

    found = [place for place in candidates if is_about_image(rows[place])]
    return min(found, key=lambda p: (not rows[p].label, rows[p].path != image.path), default=None)
