"""Writing tables row by row, as CSV, TSV, Parquet or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike, check_writable, replacing
from .paths import PathWriter, portable
from .reader import read_table

_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
_PARQUET_GROUP_ROWS = 8192  # a bound on memory

Columns = Mapping[str, type]  # each column's name and type: str, float, int or bool
Record = Mapping[str, Any]


def check_table_output(
    path: PathLike, *, may_hold_labels: bool = False, own_columns: Iterable[str] = ()
) -> None:
    """Fail before the work if the table cannot be written, or would replace someone's labels."""
    path = Path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise TauProbeError(f"Cannot write {path}: use one of {', '.join(_SUFFIXES)}.")
    check_writable(path)
    if may_hold_labels or not path.exists() or not path.stat().st_size:
        return
    try:
        for _, row in read_table(path, ("path", "label", *own_columns)):
            if holds_predictions(row):
                return
            if row.get("label", "").strip():
                break
        else:
            return
    except TauProbeError as error:
        raise TauProbeError(
            f"{path} exists and may hold labels, so it is kept. Choose another "
            f"{argument('out')}. ({error})"
        ) from error
    raise TauProbeError(
        f"{path} holds labels, so it is kept. Merge them with `tau-probe labels {path} --pool "
        f"POOL` and remove it, or choose another {argument('out')}."
    )


def holds_predictions(row: Record) -> bool:
    """Whether a row, or a header, is one of a table that `score` or `diagnose` wrote."""
    return "p_value" in row and ("score" in row or "novelty" in row)


def holds_findings(row: Record) -> bool:
    """Whether a row, or a header, is one of a table that `audit` wrote."""
    return all(name in row for name in ("issue", "severity", "related"))


def write_table(
    path: PathLike, columns: Columns, records: Iterable[Record], root: PathLike | None = None
) -> None:
    """Write atomically. Paths become relative to `root`, or to the table's own folder."""
    path = Path(path)
    relative = PathWriter(path.parent if root is None else root)
    rows = (
        {name: relative(r[name]) if name == "path" else r.get(name) for name in columns}
        for r in records
    )
    write = {".parquet": _write_parquet, ".jsonl": _write_json_lines}.get(
        path.suffix.lower(), _write_text
    )
    with replacing(path) as scratch:
        write(scratch, columns, rows)


def text_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.9g}"  # enough digits to give the float32 back
    text = str(value)
    # A spreadsheet would run such a cell as a formula. The reader takes the apostrophe off again.
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def _write_text(path: Path, columns: Columns, rows: Iterable[Record]) -> None:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        plain = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        quoted = csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for values in chain([columns], (row.values() for row in rows)):
            cells = [text_cell(value) for value in values]
            writer = quoted if needs_quotes(cells) else plain
            writer.writerow(cells)


def needs_quotes(cells: list[str]) -> bool:
    """Unquoted, a leading space is lost, and a spreadsheet may start a new cell at `;` or CR."""
    return any(cell.startswith(" ") or ";" in cell or "\r" in cell for cell in cells)


def _write_json_lines(path: Path, columns: Columns, rows: Iterable[Record]) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _write_parquet(path: Path, columns: Columns, rows: Iterable[Record]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
    schema = pa.schema({name: types[kind] for name, kind in columns.items()})
    rows = ({**row, "path": portable(row["path"])} if "path" in row else row for row in rows)
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(islice(rows, _PARQUET_GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(group, schema))
