"""The one table reader: CSV, TSV, xlsx, Parquet and JSON Lines, with every cell as text."""

import csv
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike
from tau_probe.core.labels import as_list, cell_text, normalise_label
from tau_probe.core.spellings import SAVE_AS_UTF8

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".jsonl", ".ndjson")
# Bounds on the time and memory that a wrong or damaged file can take.
MAX_TABLE_BYTES = 16 << 30
MAX_XLSX_BYTES = 1 << 30  # unpacked
MAX_LINE_CHARACTERS = 1 << 20
_PARQUET_BATCH_ROWS = 4096
_HEADER_WITHIN_ROWS = 50  # room for a title and notes above the header
_MAX_ENTRIES_AS_TEXT = 64  # A longer list, such as an embedding, is of no use as text.
_DELIMITERS = ",;\t|"
_ESCAPED_FORMULA = re.compile(r"'+[=+\-@\t\r]")

TableRow = tuple[int, dict[str, str]]  # the line number, and the cells by lower-case heading
_Cells = tuple[int, list[Any]]


class NoHeaderError(TauProbeError):
    """The table has none of the columns that were asked for."""


def read_table(
    path: PathLike, keys: Collection[str] = ("path",), headings: dict[str, str] | None = None
) -> Iterator[TableRow]:
    """Yield the rows that are not blank. The header is the first row with one of `keys`.

    `headings`, if given, is filled with each lower-case heading's own spelling.
    """
    path, headings = Path(path), {} if headings is None else headings
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise TauProbeError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 30} GiB a table.")
        if suffix in (".jsonl", ".ndjson"):
            yield from _json_rows(path, keys, headings)
        else:
            read = {".xlsx": _xlsx_cells, ".parquet": _parquet_cells}.get(suffix, _text_cells)
            yield from _under_header(path, read(path, keys), keys, headings)
    except TauProbeError:
        raise
    except Exception as error:  # Each format's library has its own errors for a damaged file.
        raise TauProbeError(f"Cannot read {path}: {brief(error)}.") from error


def _heading(cell: Any) -> str:
    return "" if cell is None else str(cell).strip().lower()


def _is_header(cells: list[Any], keys: Collection[str]) -> bool:
    return any(_heading(cell) in keys for cell in cells)


def _no_header(path: Path, keys: Collection[str]) -> TauProbeError:
    names = " or ".join(f"`{key}`" for key in keys)
    return NoHeaderError(f"{path} has no {names} column. Add a header row that names it.")


def _under_header(
    path: Path, rows: Iterator[_Cells], keys: Collection[str], headings: dict[str, str]
) -> Iterator[TableRow]:
    for line, cells in islice(rows, _HEADER_WITHIN_ROWS):
        if _is_header(cells, keys):
            header = [_heading(cell) for cell in cells]
            if twice := [name for name in (*keys, "label") if header.count(name) > 1]:
                raise TauProbeError(f"{path}, line {line}: two columns are named `{twice[0]}`.")
            break
    else:
        raise _no_header(path, keys)
    headings.update((_heading(cell), str(cell).strip()) for cell in cells)
    for line, cells in rows:
        if any(map(_heading, cells[len(header) :])):
            raise TauProbeError(
                f"{path}, line {line}: more cells than the header has names. Quote a value that "
                "holds the separator, or name the extra column."
            )
        # Joining two tables end to end repeats the header.
        if any(map(_heading, cells)) and not _repeats(header, cells):
            named = zip(header, chain(cells, [""] * len(header)), strict=False)
            yield line, cells_as_text(f"{path}, line {line}", named)


def _repeats(header: list[str], cells: list[Any]) -> bool:
    return list(filter(None, map(_heading, cells))) == list(filter(None, header))


def cells_as_text(where: str, cells: Iterable[tuple[str, Any]]) -> dict[str, str]:
    row = {}
    for name, value in cells:
        entries = 0 if isinstance(value, str) or not _has_entries(value) else len(value)
        if name == "label" and entries > 1 and not isinstance(value, bytes):
            value = as_list(value)  # As text it is refused, but only where labels are read.
        elif name == "label" and not isinstance(value, str):
            value = normalise_label(value, where)  # As text, a date would pass for a class.
        elif entries > _MAX_ENTRIES_AS_TEXT:
            value = None
        elif isinstance(value, bool):
            value = str(value).lower()
        elif isinstance(value, float):
            value = cell_text(value)  # NaN is blank, and 1.0 is 1.
        row[name] = "" if value is None else str(value)
    return row


def _has_entries(value: Any) -> bool:
    return isinstance(value, list | tuple | set | dict | bytes) or getattr(value, "ndim", 0) > 0


def _open_text(path: Path) -> IO[str]:
    # File names need not be UTF-8; such bytes pass through, and is_text finds them elsewhere.
    return open(path, encoding="utf-8-sig", errors="surrogateescape", newline="")


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
        if "\0" in line:
            raise TauProbeError(f"{path} {SAVE_AS_UTF8}.")
        if len(line) == MAX_LINE_CHARACTERS:
            raise TauProbeError(
                f"{path}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters."
            )
        yield line


def find_header(top: list[str], keys: Collection[str]) -> tuple[int, str]:
    """How many of a text table's first lines lie above its header, and its delimiter."""
    for above, line in enumerate(top):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if _is_header(cells, keys):
                return above, delimiter
    return len(top), ","


def unescaped(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if _ESCAPED_FORMULA.match(cell) else cell


def _text_cells(path: Path, keys: Collection[str]) -> Iterator[_Cells]:
    with _open_text(path) as file:
        lines = _lines(path, file)
        top = list(islice(lines, _HEADER_WITHIN_ROWS))
        above, delimiter = find_header(top, keys)
        reader = csv.reader(
            chain(top[above:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        start = above + 1
        try:
            for cells in reader:
                yield start, list(map(unescaped, cells))
                start = above + reader.line_num + 1
        except csv.Error as error:
            raise TauProbeError(f"{path}, line {start}: {error}. Check its quotes.") from error


def _xlsx_cells(path: Path, keys: Collection[str]) -> Iterator[_Cells]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_XLSX_BYTES:
            raise TauProbeError(
                f"{path} unpacks to over the limit of {MAX_XLSX_BYTES >> 30} GiB: save it as CSV."
            )
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book:
            sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
        sheets = [
            sheet
            for sheet in book
            if any(_is_header(row, keys) for row in islice(sheet.values, _HEADER_WITHIN_ROWS))
        ]
        if len(sheets) > 1:
            names = " and ".join(sheet.title for sheet in sheets)
            raise TauProbeError(f"{path}: the sheets {names} each hold a table. Keep one.")
        for sheet in sheets:
            yield from enumerate(map(list, sheet.values), 1)


def _parquet_cells(path: Path, keys: Collection[str]) -> Iterator[_Cells]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as table:
        yield 0, table.schema_arrow.names
        line = 0
        for batch in table.iter_batches(_PARQUET_BATCH_ROWS):
            for cells in zip(*batch.to_pydict().values(), strict=True):
                line += 1
                yield line, list(cells)


def _json_rows(path: Path, keys: Collection[str], headings: dict[str, str]) -> Iterator[TableRow]:
    with _open_text(path) as file:
        for line, text in enumerate(_lines(path, file), 1):
            if not text.strip():
                continue
            try:
                record = json.loads(text, parse_float=str)
            except ValueError as error:
                raise TauProbeError(f"{path}, line {line}: not valid JSON.") from error
            if not isinstance(record, dict) or not _is_header(list(record), keys):
                # Only the first record stands for a header.
                problem = TauProbeError if headings else NoHeaderError
                raise problem(f"{path}, line {line}: not an object with `{next(iter(keys))}`.")
            headings.update((_heading(name), name.strip()) for name in record)
            named = ((_heading(name), value) for name, value in record.items())
            yield line, cells_as_text(f"{path}, line {line}", named)
