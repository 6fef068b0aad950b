"""An evaluation's figures for each value of one column."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require, some
from tau_probe.core.labels import plain_text
from tau_probe.core.rows import METADATA, Row
from tau_probe.detect.evaluation import Measured
from tau_probe.encode.reader import Reader
from .eval_sets import ScoredSets

_MAX_VALUES = 200  # Each takes a bootstrap, and nobody reads a longer table.


def check_column(column: str, rows: Iterable[Row]) -> None:
    """Refuse a column that no image has, or that has too many values."""
    every = [_cells(row) for row in rows]
    values = {cells.get(_key(column), "").casefold() for cells in every} - {""}
    filled = sorted({name for cells in every for name, text in cells.items() if text})
    require(
        values,
        f"No test image has a value for {column!r}. {argument('by')} can be {some(filled, 20)}.",
    )
    require(
        len(values) <= _MAX_VALUES,
        f"{column!r} has {len(values):,} values, and {argument('by')} takes at most {_MAX_VALUES}. "
        "Add a column that puts them in ranges.",
    )


def check_listed_column(column: str, readers: list[Reader]) -> None:
    """`check_column` before any image is embedded, where a listing already shows every row."""
    listed = [list(reader.items()) for reader in readers]
    is_whole = all(
        len(items) == reader.total for items, reader in zip(listed, readers, strict=True)
    )
    rows = [item for items in listed for item in items]
    if is_whole and not any(item.is_archive for item in rows):
        check_column(column, rows)


def figures_by(column: str, sets: ScoredSets, seed: int) -> dict[str, Any]:
    """A value's unfamiliar images are told from its known ones.

    Where a value has images of one kind only, as a kind of defect does, the whole other set stands
    in, and that set's own rate is left out.
    """
    spellings: dict[str, str] = {}
    known = {name: _slices(data, column, spellings) for name, data in sets.known.items()}
    detection = []
    for name, whole in sets.unfamiliar.items():
        baseline = sets.baseline(name)
        inside, outside = known[baseline], _slices(whole, column, spellings)
        for value in sorted(inside.keys() | outside.keys()):
            if not value and not (value in inside and value in outside):
                continue  # A set without the column is not a slice of its own.
            pair = inside.get(value, sets.known[baseline]), outside.get(value, whole)
            borrowed = {"false_alarm": value not in inside, "detected": value not in outside}
            blanks = {figure: None for figure, is_borrowed in borrowed.items() if is_borrowed}
            for row in sets.detection(name, *pair, seed):
                detection.append({"value": value, **row, **blanks})
    classification = [
        {"value": value, **sets.classification(name, slices[value])}
        for name, slices in known.items()
        for value in sorted(slices)
    ]
    return {"column": column, "detection": detection, "classification": classification}


def _slices(data: Measured, column: str, spellings: dict[str, str]) -> dict[str, Measured]:
    """Values that differ only in case are one, under the first spelling in `spellings`."""
    rows = defaultdict(list)
    for number, row in enumerate(data.embeddings.rows):
        value = _cells(row).get(_key(column), "")
        rows[spellings.setdefault(value.casefold(), value)].append(number)
    return {value: data[numbers] for value, numbers in rows.items()}


def _cells(row: Row) -> dict[str, str]:
    ours = {name: getattr(row, name) or "" for name in ("label", *METADATA)}
    folder = {"folder": os.path.basename(os.path.dirname(row.path))}
    theirs = {_key(heading): plain_text(text) for heading, text in row.user_cells().items()}
    return folder | theirs | ours


def _key(heading: str) -> str:
    return plain_text(heading).casefold()
