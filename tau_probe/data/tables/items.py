"""The rows of a table as images with their labels."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike
from tau_probe.core.spellings import SAVE_AS_UTF8, Spellings, is_text
from tau_probe.data.containers.hub import image_column
from tau_probe.data.items import Item, is_url, split_member
from .paths import PathFinder
from .reader import TABLE_SUFFIXES, NoHeaderError, Row, read_table
from .writer import holds_predictions

# Where a table has no `path`, the first of these that it has names the images.
PATH_COLUMNS = (
    *("path", "image_path", "img_path", "file_path", "filepath", "file_name", "filename", "file"),
    *("image_name", "image", "img", "image_id", "imageid", "id_code", "id"),
)
_NOT_LABEL_COLUMNS = {"", *PATH_COLUMNS, "picked", "error", "hash", "group", "unnamed: 0"}
_ONE, _ZERO = ("1", "1.0", "true"), ("0", "0.0", "false", "")
_OUR_HASH = re.compile(r"[0-9a-f]{64}")


def is_table(path: str) -> bool:
    if not path.lower().endswith(".parquet"):
        return path.lower().endswith(TABLE_SUFFIXES)
    import pyarrow.parquet as pq

    try:
        return image_column(pq.read_schema(path)) is None
    except (OSError, ValueError):
        return True  # The table reader says what is wrong with it.


def table_items(table: PathLike, *, labelled: bool, root: PathLike | None = None) -> Iterator[Item]:
    headings: dict[str, str] = {}
    try:
        keys: tuple[str, ...] = ("path",)
        next(read_table(table, keys, headings), None)
    except NoHeaderError as no_path:
        try:
            next(read_table(table, keys := PATH_COLUMNS, headings), None)
        except NoHeaderError:
            raise no_path from None
    folder = Path(table).parent if root is None else root
    return row_items(str(table), lambda: read_table(table, keys), headings, folder, labelled)


def row_items(
    table: str,
    rows: Callable[[], Iterable[Row]],
    headings: dict[str, str],
    folder: PathLike,
    labelled: bool,
    unit: str = "line",
) -> Iterator[Item]:
    """`headings` gives each lower-case column name its own spelling."""
    column = next((name for name in PATH_COLUMNS if name in headings), "path")
    classes = _one_hot_columns(table, rows, headings) if labelled else []
    is_scores = holds_predictions(headings)  # Its `group` is one of look-alike flagged images.
    if labelled and is_scores:
        warn(f"{table} is a table of scores: its labels are a probe's predictions.")
    spell, find = Spellings(), PathFinder(folder)
    labelled_at: dict[str, tuple[str, int]] = {}
    for line, row in rows():
        where = f"{table}, {unit} {line}"
        if not row.get(column, "").strip():
            raise TauProbeError(f"{where}: the path is empty.")
        path = find(row[column], where)
        if not is_text(path) and not _exists(path):
            raise TauProbeError(f"{where} {SAVE_AS_UTF8}.")
        group = "" if is_scores else row.get("group", "").strip()
        if not labelled:
            yield Item(path, group=group)
            continue
        given = _marked_class(row, classes, headings, where) if classes else row.get("label")
        content = ""
        if label := spell(given, where):
            first, first_line = labelled_at.setdefault(path, (label, line))
            if first != label:
                raise TauProbeError(
                    f"{table}: {path} is labelled {first!r} on {unit} {first_line} and "
                    f"{label!r} on {unit} {line}. Keep one."
                )
            # A skipped row would drop a label, and the usual cause is a typo or a moved table.
            if not _exists(path):
                raise TauProbeError(
                    f"{where}: {path} does not exist. Paths are relative to the table's folder, "
                    "or to --root."
                )
            content = _cell(row, "hash")
        content = content if _OUR_HASH.fullmatch(content) else ""
        yield Item(path, label, row.get("picked", "").strip(), group=group, hash=content)


def _exists(path: str) -> bool:
    return is_url(path) or os.path.lexists(split_member(path)[0])


def _one_hot_columns(
    table: str, rows: Callable[[], Iterable[Row]], headings: dict[str, str]
) -> list[str]:
    """The classes of a table that has no `label`, but a column of 0 and 1 for each."""
    others = [name for name in headings if name not in _NOT_LABEL_COLUMNS]
    if "label" in headings or not others or holds_predictions(headings):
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
