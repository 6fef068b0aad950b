"""What is known about each image, apart from its pixels and its features.

`Row` declares the columns, once. Every reader and writer takes them from `COLUMNS`, so a field
that is added to `Row` is read from tables and kept in embeddings, probes, batches and label tables.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .errors import TauProbeError
from .image_ref import SEPARATOR, ImageRef
from .labels import as_list, cell_text, normalise_groups, normalise_labels, plain_text

_MAX_CELL_CHARACTERS = 32_767  # what a spreadsheet's cell holds; a longer one is not carried
_SECONDS = re.compile(r"\d+(\.\d+)?")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # A table that held one could not be read again.

# Where in its file a row is. These travel among the user's columns, and every output table has
# those that any of its rows has.
TIME = "time"  # a frame's seconds since the start of its video
ANNOTATION = "annotation"  # a box's id in its annotation file
PLACE_COLUMNS: dict[str, type] = {TIME: float, ANNOTATION: str}
Place = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Row:
    """One image. Every field is text, and its default means that it is not known."""

    path: str = ""  # an `ImageRef` as text; empty for an image in memory
    label: str | None = None
    # The strategy that chose the image to be labelled.
    picked: str = field(default="", metadata={"plural": "picked"})
    # The SHA-256 of the image's content.
    hash: str = field(default="", metadata={"plural": "hashes"})
    # Images of one group, such as a patient or a video, are not independent.
    group: str = ""
    # The other columns of the user's table, as a JSON object from heading to text.
    user_columns: str = field(default="", metadata={"plural": "user_columns"})

    def values(self) -> dict[str, Any]:
        """The columns by name, without the fields that a subclass adds."""
        return {name: getattr(self, name) for name in COLUMNS}

    def user_cells(self) -> dict[str, str]:
        return json.loads(self.user_columns) if self.user_columns else {}

    def with_cell(self, heading: str, text: str) -> Self:
        """It takes the place of a user's column of that name."""
        cells = {name: cell for name, cell in self.user_cells().items() if name.lower() != heading}
        return replace(self, user_columns=json.dumps(cells | {heading: text}))

    def place(self) -> Place:
        """Its `PLACE_COLUMNS`: a frame's time and a box's id. A whole image has neither."""
        if not self.user_columns or SEPARATOR not in self.path:
            return {}
        ref, cells, place = ImageRef.parse(self.path), self.user_cells(), Place()
        if ref.frame is not None and _SECONDS.fullmatch(cells.get(TIME, "")):
            place[TIME] = float(cells[TIME])
        if ref.box is not None and cells.get(ANNOTATION):
            place[ANNOTATION] = cells[ANNOTATION]
        return place

    def metadata(self) -> dict[str, Any]:
        """The `METADATA` columns that are known, and `user_columns`."""
        return {name: value for name in (*METADATA, USER_COLUMNS) if (value := getattr(self, name))}

    def with_metadata_from(self, other: "Row") -> Self:
        """Fill in the `METADATA` and user's cells that this row lacks. Its own values are kept."""
        offered = other.metadata()
        if not offered:
            return self
        filled = offered | self.metadata()
        if self.user_columns and other.user_columns:
            filled[USER_COLUMNS] = json.dumps(_filled(self.user_cells(), other.user_cells()))
        return replace(self, **filled)


COLUMNS = tuple(column.name for column in fields(Row))
USER_COLUMNS = "user_columns"
TAKEN_OUT = "review"  # the `picked` of an image that a review took out of the set
# The columns that a table holds under these names. It holds the user's under their own.
TABLE_COLUMNS = tuple(name for name in COLUMNS if name != USER_COLUMNS)
# The columns that the user's data supplies. They are read even where labels are not, and tables
# that we write have one only if some row has a value for it.
METADATA = tuple(name for name in TABLE_COLUMNS if name not in ("path", "label", "picked", "hash"))
# What a whole column is called in `Embeddings` and in a stored probe.
PLURALS = {column.name: column.metadata.get("plural", f"{column.name}s") for column in fields(Row)}
_BLANKS = Row().values()

RowIndex = Sequence[int] | np.ndarray | Tensor | slice


@dataclass(frozen=True, repr=False)
class Rows:
    """Many `Row`s, held as one list for each of `COLUMNS`. Indexing takes several rows."""

    columns: Mapping[str, list[Any]]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Rows":
        columns = {name: [getattr(row, name) for row in rows] for name in COLUMNS}
        return cls.from_columns(len(rows), columns)

    @classmethod
    def from_columns(cls, count: int, given: Mapping[str, Any]) -> "Rows":
        """`count` rows from lists or arrays of any type. A missing or empty column is blank."""
        columns = {}
        for name, blank in _BLANKS.items():
            values = _normalised(name, given.get(name, ()))
            if values and len(values) != count:
                raise TauProbeError(
                    f"There are {count:,} feature rows but {len(values):,} {PLURALS[name]}."
                )
            columns[name] = values or [blank] * count
        return cls(columns)

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls({name: [v for part in parts for v in part.columns[name]] for name in COLUMNS})

    @property
    def paths(self) -> list[str]:
        return self.columns["path"]

    @property
    def labels(self) -> list[str | None]:
        return self.columns["label"]

    @property
    def picked(self) -> list[str]:
        return self.columns["picked"]

    @property
    def hashes(self) -> list[str]:
        return self.columns["hash"]

    @property
    def groups(self) -> list[str]:
        return self.columns["group"]

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"Rows({len(self)})"

    def __iter__(self) -> Iterator[Row]:
        return map(self.row, range(len(self)))

    def __getitem__(self, rows: RowIndex) -> "Rows":
        index = row_numbers(rows, len(self)).tolist()
        return Rows({name: [column[i] for i in index] for name, column in self.columns.items()})

    def row(self, number: int) -> Row:
        return Row(**{name: column[number] for name, column in self.columns.items()})

    def name(self, row: int) -> str:
        """What a message calls the row."""
        return self.paths[row] or f"row {row}"

    def identities(self) -> list[str]:
        """A key that two copies of one image share. A row with no hash is a copy of no other."""
        return [known or f"row {row}" for row, known in enumerate(self.hashes)]

    def places(self) -> list[Place]:
        """Each row's `place`."""
        pairs = zip(self.paths, self.columns[USER_COLUMNS], strict=True)
        return [Row(path, user_columns=cells).place() if cells else {} for path, cells in pairs]

    def class_numbers(self) -> Tensor:
        """Each row's label as a number from 0. Having no label counts as one more class."""
        names = [label or "" for label in self.labels]
        return torch.from_numpy(np.unique(names, return_inverse=True)[1])

    def replace(self, **columns: Iterable[Any]) -> "Rows":
        return Rows.from_columns(len(self), {**self.columns, **columns})

    def labelled(self, labels: Iterable[object]) -> "Rows":
        listed = normalise_labels(labels)
        if len(listed) != len(self):
            raise TauProbeError(f"There are {len(self):,} images but {len(listed):,} labels.")
        return self.replace(label=listed)


def row_numbers(rows: RowIndex, count: int) -> np.ndarray:
    """Row numbers, a mask or a slice, as row numbers."""
    return np.arange(count)[rows.numpy() if isinstance(rows, Tensor) else rows]


def metadata_in(
    record: Mapping[str, Any], headings: Mapping[str, str] | None = None, own: Collection[str] = ()
) -> dict[str, Any]:
    """The `METADATA` and `user_columns` of one record of a user's table or data set, as text.

    `headings` gives the user's spelling of each key. `own` names other keys that are not theirs.
    """
    cells = {}
    for name, value in record.items():
        is_ours = not name or name.lower() in TABLE_COLUMNS or name in own
        if not is_ours and isinstance(value, str | int | float | None):
            text = cell_text(value)
            heading = _NOT_TEXT.sub("\ufffd", (headings or {}).get(name, name))
            cells[heading] = (
                "" if len(text) > _MAX_CELL_CHARACTERS else _NOT_TEXT.sub("\ufffd", text)
            )
    found = {name: plain_text(cell_text(record.get(name))) for name in METADATA}
    return found | {USER_COLUMNS: json.dumps(cells) if cells else ""}


def metadata_table(
    rows: Sequence[Row], taken: Collection[str] = ()
) -> tuple[list[str], list[dict[str, str]]]:
    """The headings and each row's cells, for the `METADATA` in use and the user's columns.

    A user's column is left out if its name is `taken` by another column of the table.
    """
    headings = {name: name for name in METADATA if any(getattr(row, name) for row in rows)}
    records = []
    for row in rows:
        record = {name: getattr(row, name) for name in METADATA if name in headings}
        for heading, text in row.user_cells().items():
            if heading.lower() not in taken:
                record[headings.setdefault(heading.lower(), heading)] = text
        records.append(record)
    return list(headings.values()), records


def place_columns(records: Iterable[Mapping[str, Any]]) -> dict[str, type]:
    """The `PLACE_COLUMNS` that any of these records has."""
    used = {name for record in records for name in PLACE_COLUMNS if name in record}
    return {name: kind for name, kind in PLACE_COLUMNS.items() if name in used}


def _filled(own: dict[str, str], offered: dict[str, str]) -> dict[str, str]:
    """Headings that differ only in case are one column, as they are in a table."""
    headings = {heading.lower(): heading for heading in own}
    for heading, text in offered.items():
        heading = headings.get(heading.lower(), heading)
        own[heading] = own.get(heading) or text
    return own


def _normalised(column: str, values: Any) -> list[Any]:
    if column == "label":
        return normalise_labels(values)
    if column == "group":
        return normalise_groups(values)
    return [value if type(value) is str else cell_text(value) for value in as_list(values)]
