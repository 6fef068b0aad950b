"""Changing some cells of a user's table, and leaving the rest as it was saved."""

import codecs
import csv
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tau_probe.core.rows import TABLE_COLUMNS
from tau_probe.data.tables.paths import portable
from tau_probe.data.tables.reader import find_header, unescaped
from tau_probe.data.tables.writer import needs_quotes, text_cell

Cells = dict[str, str]


@dataclass(frozen=True)
class TableEdit:
    """`changed` is keyed by the table reader's line numbers, and None removes a row."""

    changed: dict[int, Cells | None]
    added: list[Cells]
    keys: tuple[str, ...] = ("path",)  # The header is the first row with one of these.

    def columns(self) -> dict[str, str]:
        """The heading of each column that is written, by its lower-case name."""
        rows = [*self.added, *filter(None, self.changed.values())]
        return {heading.lower(): heading for cells in rows for heading in cells}


def editor_for(table: Path) -> Callable[[Path, TableEdit, Path], None]:
    """A function that reads a table, and writes it with an edit to another path."""
    return {".parquet": _parquet, ".jsonl": _json_lines}.get(table.suffix.lower(), _text)


def _lines(table: Path) -> list[str]:
    with open(table, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return list(file)


def _text(table: Path, edit: TableEdit, out: Path) -> None:
    lines = _lines(table)
    above, delimiter = find_header(lines, edit.keys)
    ending = "\r\n" if lines[above].endswith("\r\n") else "\n"
    lines[-1] += "" if lines[-1].endswith(("\n", "\r")) else ending
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True)
    header = next(reader)
    names = [unescaped(name).strip().lower() for name in header]
    new = [name for name in edit.columns() if name not in names]

    def line(cells: list[str], values: Cells) -> str:
        cells = cells[: len(names)]
        cells += [""] * (len(names) + len(new) - len(cells))
        for name, value in values.items():
            cells[[*names, *new].index(name.lower())] = text_cell(value)
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=delimiter,
            lineterminator=ending,
            quoting=csv.QUOTE_ALL if needs_quotes(cells) else csv.QUOTE_MINIMAL,
        ).writerow(cells)
        return text.getvalue()

    start, headings = above + reader.line_num, {name: edit.columns()[name] for name in new}
    written = [*lines[:above], line(header, headings)] if new else lines[:start]
    for cells in reader:
        end, values = above + reader.line_num, edit.changed.get(start + 1, {})
        if cells == header:  # Joining two tables end to end repeats it.
            values = headings
        if values is not None:  # None removes the row.
            is_changed = values or (new and cells)
            written += [line(cells, values)] if is_changed else lines[start:end]
        start = end
    written += [line([], values) for values in edit.added]
    with open(table, "rb") as file:
        mark = codecs.BOM_UTF8 if file.read(3) == codecs.BOM_UTF8 else b""
    out.write_bytes(mark + "".join(written).encode(errors="surrogateescape"))


def _json_lines(table: Path, edit: TableEdit, out: Path) -> None:
    written = []
    for number, line in enumerate(_lines(table), 1):
        values = edit.changed.get(number, {})
        if values:
            record = json.loads(line)
            spelled = {name.strip().lower(): name for name in record}
            line = json.dumps(record | {spelled.get(k.lower(), k): v for k, v in values.items()})
        if values is not None:
            written.append(line.rstrip("\r\n"))
    written += map(json.dumps, edit.added)
    out.write_bytes("".join(f"{line}\n" for line in written).encode(errors="surrogateescape"))


def _parquet(table: Path, edit: TableEdit, out: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetFile(table) as file:
        stored = file.read()
    kept = [row for row in range(len(stored)) if edit.changed.get(row + 1, {}) is not None]
    edits = [edit.changed.get(row + 1) or {} for row in kept] + edit.added
    values = [{heading.lower(): text for heading, text in cells.items()} for cells in edits]
    rows = pa.array(kept + [None] * len(edit.added), pa.int64())
    columns, names = [column.take(rows) for column in stored.columns], stored.column_names
    metadata = stored.schema.metadata
    for name, spelled in edit.columns().items():
        if name not in (heading.strip().lower() for heading in names):
            columns, names = [*columns, pa.nulls(len(rows), pa.string())], [*names, spelled]
        place = [heading.strip().lower() for heading in names].index(name)
        if name not in TABLE_COLUMNS:
            columns[place] = _in_own_type(columns[place], [cells.get(name) for cells in values])
            continue
        before = columns[place].cast(pa.string()).to_pylist()
        texts = [
            (portable(cells[name]) or None) if name in cells else old
            for cells, old in zip(values, before, strict=True)
        ]
        column = pa.array(texts, pa.string())
        try:
            typed = column.cast(columns[place].type)
        except pa.ArrowException:
            typed = column
        if typed.type == columns[place].type and typed.cast(pa.string()).equals(column):
            columns[place] = typed
        else:  # A class name has joined a column of numbers, which the metadata describes.
            columns[place], metadata = column, None
    pq.write_table(pa.Table.from_arrays(columns, names, metadata=metadata), out)


def _in_own_type(column: Any, texts: list[str | None]) -> Any:
    """A user's Parquet column with some cells replaced, unless its type cannot hold their text."""
    import pyarrow as pa

    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    try:
        new = pa.array([text or None for text in texts], pa.string()).cast(column.type)
    except pa.ArrowException:
        return column
    places = [row if text is None else len(texts) + row for row, text in enumerate(texts)]
    return pa.chunked_array([*column.chunks, new]).take(places)
