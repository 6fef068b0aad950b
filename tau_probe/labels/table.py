"""The label table: its rows, read and changed under a lock."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike, expanded, replacing
from tau_probe.core.spellings import SAVE_AS_UTF8, Spellings, is_text
from tau_probe.data.items import absolute
from tau_probe.data.tables.paths import PathWriter, locate
from tau_probe.data.tables.reader import read_table
from tau_probe.data.tables.writer import check_table_output, holds_predictions, write_table
from .records import recorded_hash
from .table_edits import Cells, Patch, patcher_for

_COLUMNS = ("path", "label", "picked", "hash")


@dataclass(eq=False)
class Row:
    path: str  # absolute
    label: str = ""
    picked: str = ""
    hash: str = ""
    reviewed: str = ""  # the kinds of audit finding that someone has settled
    line: int | None = field(default=None, repr=False)  # None until it is saved

    def cells(self) -> Cells:
        return {name: getattr(self, name) for name in (*_COLUMNS, "reviewed")}


class LabelTable:
    """Columns that a `Row` lacks are the user's, and stay as they are."""

    def __init__(self, path: PathLike, root: PathLike | None = None) -> None:
        self.path = expanded(path)
        self._folder = self.path.parent if root is None else expanded(root)

    def check_writable(self) -> None:
        check_table_output(self.path, may_hold_labels=True)

    def rows(self, spell: Spellings | None = None) -> list[Row]:
        spell, rows = spell or Spellings(), []
        for line, cells in read_table(self.path) if self._exists() else []:
            where = f"{self.path}, line {line}"
            if holds_predictions(cells) or {"issue", "severity"} <= cells.keys():
                raise TauProbeError(
                    f"{self.path} is a table of scores or issues, not labels. Choose another --out."
                )
            if not all(is_text(cell) for name, cell in cells.items() if name != "path"):
                raise TauProbeError(f"{where} {SAVE_AS_UTF8}.")
            if not cells["path"].strip():
                raise TauProbeError(f"{where}: the path is empty.")
            path = absolute(locate(cells["path"], self._folder))
            label, picked = spell(cells.get("label"), where) or "", cells.get("picked", "").strip()
            content = recorded_hash(cells.get("hash", ""))
            rows.append(Row(path, label, picked, content, cells.get("reviewed", ""), line))
        return rows

    @contextmanager
    def editing(self, spell: Spellings | None = None) -> Iterator[list[Row]]:
        """Change, add or remove rows. They are on disk, all or none, when the block ends."""
        from filelock import FileLock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Two writers at once would each save the table without the other's labels.
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            rows = self.rows(spell)
            before = {row.line: row.cells() for row in rows if row.line is not None}
            yield rows
            self._save(rows, before)

    def _exists(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _save(self, rows: list[Row], before: dict[int, Cells]) -> None:
        if not self._exists():
            if rows:
                columns = dict.fromkeys(
                    _COLUMNS + ("reviewed",) * any(r.reviewed for r in rows), str
                )
                write_table(self.path, columns, map(asdict, rows), self._folder)
            return
        relative = PathWriter(self._folder)

        def differing(row: Row, earlier: Cells) -> Cells:
            cells = {k: v for k, v in row.cells().items() if v != earlier.get(k)}
            return cells | {"path": relative(row.path)} if "path" in cells else cells

        changed: dict[int, Cells | None] = dict.fromkeys(before)
        changed |= {r.line: differing(r, before[r.line]) for r in rows if r.line is not None}
        changed = {line: cells for line, cells in changed.items() if cells != {}}
        added = [differing(row, {"reviewed": ""}) for row in rows if row.line is None]
        if changed or added:
            with replacing(self.path) as scratch:
                patcher_for(self.path)(self.path, Patch(changed, added), scratch)


def row_of(rows: list[Row], path: str, content: str) -> Row | None:
    """The row about this image, a labelled one first. Where both have a hash, that decides."""
    about = [r for r in rows if (r.hash == content if r.hash and content else r.path == path)]
    return min(about, key=lambda row: (not row.label, row.path != path), default=None)
