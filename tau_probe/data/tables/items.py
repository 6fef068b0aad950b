"""The rows of a table as images with their labels."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import COLUMNS, PLACE_COLUMNS, TAKEN_OUT, metadata_in
from tau_probe.core.spellings import SAVE_AS_UTF8, Spellings, is_text
from tau_probe.data.boxes import NO_BOX
from tau_probe.data.hub_columns import image_column
from tau_probe.data.items import Item
from .box_columns import BoxColumns
from .conflicts import are_conflicts_allowed
from .paths import PathFinder
from .reader import TABLE_SUFFIXES, NoHeaderError, TableRow, read_table
from .writer import holds_findings, holds_predictions

# Where a table has no `path`, the first of these that it has names the images.
PATH_COLUMNS = (
    *("path", "image_path", "img_path", "file_path", "filepath", "file_name", "filename", "file"),
    *("image_name", "image", "img", "image_id", "imageid", "id_code", "id"),
)
_NOT_LABEL_COLUMNS = {"", *PATH_COLUMNS, *COLUMNS, "error", "unnamed: 0"}
_BATCH_COLUMNS = {"rank", "predicted", "reason"}  # what `select` adds to an image's own
_ONE = ("1", "1.0", "true")
_ZERO = ("0", "0.0", "false", "")
_SHA256 = re.compile(r"[0-9a-f]{64}")


def is_table(path: str) -> bool:
    if not path.lower().endswith(".parquet"):
        return path.lower().endswith(TABLE_SUFFIXES)
    import pyarrow.parquet as pq

    try:
        return image_column(pq.read_schema(path)) is None
    except (OSError, ValueError):
        return True  # The table reader says what is wrong with it.


def table_items(
    table: PathLike,
    *,
    labelled: bool,
    root: PathLike | None = None,
    passed_over: Counter[str] | None = None,
) -> Iterator[Item]:
    rows, headings = open_table(table)
    folder = Path(table).parent if root is None else root
    return row_items(str(table), rows, headings, folder, labelled, passed_over=passed_over)


def open_table(table: PathLike) -> tuple[Callable[[], Iterable[TableRow]], dict[str, str]]:
    """A function that reads its rows, and the spelling of each lower-case heading."""
    headings: dict[str, str] = {}
    keys: tuple[str, ...] = ("path",)
    try:
        next(read_table(table, keys, headings), None)  # Reading one row fills `headings`.
    except NoHeaderError as no_path:
        keys = PATH_COLUMNS
        try:
            next(read_table(table, keys, headings), None)
        except NoHeaderError:
            raise no_path from None
    return partial(read_table, table, keys), headings


def row_items(
    table: str,
    rows: Callable[[], Iterable[TableRow]],
    headings: dict[str, str],
    folder: PathLike,
    labelled: bool,
    unit: str = "line",
    passed_over: Counter[str] | None = None,
) -> Iterator[Item]:
    """`headings` gives each lower-case column name its own spelling."""
    column = path_column(headings)
    if labelled and holds_predictions(headings):
        raise TauProbeError(
            f"{table} is a table of scores, so its labels are only a probe's predictions, and its "
            "images may be unfamiliar. Choose images with `tau-probe select`, label them, and use "
            "that table. If you have checked every row, keep only `path` and `label`."
        )
    boxes = BoxColumns.find(table, rows, headings)
    label_column = boxes.label if boxes else "label"
    has_labels = label_column in headings
    classes = _one_hot_columns(table, rows, headings) if labelled and not has_labels else []
    spell, find = Spellings(), PathFinder(folder)
    labelled_at: dict[str, tuple[str, int]] = {}
    for line, row in rows():
        where = f"{table}, {unit} {line}"
        if not row.get(column, "").strip():
            raise TauProbeError(f"{where}: the path is empty.")
        ref = find(row[column], where)
        path, metadata = str(ref), table_metadata(row, headings, column, boxes.own if boxes else ())
        if not all(map(is_text, metadata.values())) or not (is_text(path) or _exists(ref)):
            raise TauProbeError(f"{where} {SAVE_AS_UTF8}.")
        item = Item.at(ref, **metadata)
        if boxes and ref.box is None:
            if boxes.is_blank(row):
                if passed_over is not None:
                    passed_over[NO_BOX] += 1
                continue
            item = boxes.item(item, row, line)
            path = item.path
        if not labelled:
            yield item
            continue
        given = _marked_class(row, classes, headings, where) if classes else row.get(label_column)
        content_hash = ""
        if (label := spell(given, where)) and not item.error:
            first, first_line = labelled_at.setdefault(path, (label, line))
            if first != label and not are_conflicts_allowed():
                raise TauProbeError(
                    f"{table}: {path} is labelled {first!r} on {unit} {first_line} and "
                    f"{label!r} on {unit} {line}. Keep one."
                )
            # A skipped row would drop a label, and the usual cause is a typo or a moved table.
            if not _exists(ref):
                raise TauProbeError(
                    f"{where}: {path} does not exist. Paths are relative to the table's folder, "
                    f"or to {argument('root')}."
                )
            content_hash = recorded_hash(row.get("hash", ""))
        picked = row.get("picked", "").strip()
        if is_taken_out(label, row.get("reviewed", "")):
            picked = TAKEN_OUT
        yield replace(item, label=label, picked=picked, hash=content_hash)


def path_column(headings: Collection[str]) -> str:
    return next((name for name in PATH_COLUMNS if name in headings), "path")


def table_metadata(
    row: Mapping[str, str],
    headings: Mapping[str, str],
    column: str = "path",
    also_ours: Collection[str] = (),
) -> dict[str, str]:
    """A row's group and the user's own columns, without those that one of our commands added."""
    if holds_predictions(row):  # There, even `group` is ours: it numbers the flagged clusters.
        placed = {name: row[name] for name in PLACE_COLUMNS if row.get(name)}
        return metadata_in(placed) if placed else {}
    own = {column, "reviewed", *also_ours}
    if holds_findings(row):
        own |= row.keys() - PLACE_COLUMNS.keys()
    elif row.keys() >= _BATCH_COLUMNS:
        own |= {*_BATCH_COLUMNS, "index"}
    return metadata_in(row, headings, own)


def is_taken_out(label: str | None, reviewed: str) -> bool:
    """A reviewed row with no label is, unless it was `kept` so, or belongs with its `group`."""
    marks = set(reviewed.split())
    return not label and "kept" not in marks and bool(marks - {"group"})


def recorded_hash(cell: str) -> str:
    """Empty unless the cell holds a SHA-256: it may be an MD5, or rounded by a spreadsheet."""
    cell = cell.strip().lower()
    return cell if _SHA256.fullmatch(cell) else ""


def _exists(ref: ImageRef) -> bool:
    """A URL is assumed to, since finding out takes a request."""
    return ref.is_remote or os.path.lexists(ref.file)


def _one_hot_columns(
    table: str, rows: Callable[[], Iterable[TableRow]], headings: dict[str, str]
) -> list[str]:
    """The classes of a table that has no `label`, but a column of 0 and 1 for each."""
    others = [name for name in headings if name not in _NOT_LABEL_COLUMNS]
    if not others:
        return []
    binary = others
    for _, row in rows():
        binary = [name for name in binary if _cell(row, name) in (*_ONE, *_ZERO)]
        if len(binary) < 2:
            break
    # Beside other columns they could be flags, unless every row has exactly one.
    marks = (sum(_cell(row, name) in _ONE for name in binary) for _, row in rows())
    if len(binary) > 1 and (binary == others or all(count == 1 for count in marks)):
        return binary
    warn(
        f"{table} has no `label` column, so its images count as unlabelled. If one of "
        f"{', '.join(sorted(others))} holds the labels, rename it. One-hot columns must hold "
        "only 0 and 1."
    )
    return []


def _marked_class(
    row: dict[str, str], classes: list[str], headings: dict[str, str], where: str
) -> str | None:
    marked = [headings[name] for name in classes if _cell(row, name) in _ONE]
    if len(marked) > 1:
        raise TauProbeError(
            f"{where}: both {marked[0]} and {marked[1]} are marked, and an image has one class. "
            "Keep one, or add a `label` column."
        )
    return marked[0] if marked else None


def _cell(row: dict[str, str], name: str) -> str:
    return row.get(name, "").strip().lower()
