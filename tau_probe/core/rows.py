"""What is known about each image, apart from its pixels and its features.

`Row` declares the columns, once. Every reader and writer takes them from `COLUMNS`, so a field
that is added to `Row` is read from tables and kept in embeddings, probes, batches and label tables.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from .errors import TauProbeError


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

    def values(self) -> dict[str, Any]:
        """The columns by name, without the fields that a subclass adds."""
        return {name: getattr(self, name) for name in COLUMNS}

    def metadata(self) -> dict[str, Any]:
        """The `METADATA` columns that are known."""
        return {name: value for name in METADATA if (value := getattr(self, name))}

    def with_metadata_from(self, other: "Row") -> Self:
        """Fill in the `METADATA` columns that this row lacks. Its own values are kept."""
        offered = other.metadata()
        return replace(self, **(offered | self.metadata())) if offered else self


COLUMNS = tuple(column.name for column in fields(Row))
# The columns that the user's data supplies. They are read even where labels are not, and tables
# that we write have one only if some row has a value for it.
METADATA = tuple(name for name in COLUMNS if name not in ("path", "label", "picked", "hash"))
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
        return cls({name: [getattr(row, name) for row in rows] for name in COLUMNS})

    @classmethod
    def from_columns(cls, count: int, given: Mapping[str, Any]) -> "Rows":
        """`count` rows from lists or arrays of any type. A missing or empty column is blank."""
        columns = {}
        for name, blank in _BLANKS.items():
            values = [label_text(value) or blank for value in _as_list(given.get(name, ()))]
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

    def replace(self, **columns: Iterable[Any]) -> "Rows":
        return Rows.from_columns(len(self), {**self.columns, **columns})

    def labelled(self, labels: Iterable[object]) -> "Rows":
        listed = _as_list(labels)
        if len(listed) != len(self):
            raise TauProbeError(f"There are {len(self):,} images but {len(listed):,} labels.")
        return self.replace(label=listed)


def row_numbers(rows: RowIndex, count: int) -> np.ndarray:
    """Row numbers, a mask or a slice, as row numbers."""
    return np.arange(count)[rows.numpy() if isinstance(rows, Tensor) else rows]


def metadata_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """The `METADATA` columns of one record of a user's table or data set, as text."""
    return {name: (label_text(record.get(name)) or "").strip() for name in METADATA}


def metadata_columns(rows: Iterable[Row]) -> list[str]:
    """Those of `METADATA` that any of the rows has a value for."""
    used = {name for row in rows for name in row.metadata()}
    return [name for name in METADATA if name in used]


def label_text(label: Any) -> str | None:
    """A label or another cell of any type as text; None, NaN, pandas' NA and "" give None."""
    if type(label) is str:
        return label or None
    if isinstance(label, Tensor | np.generic):
        label = label.item()
    # NaN is unequal to itself, and comparing NA gives NA.
    if label is None or (label == label) is not True:
        return None
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return str(label) or None


def _as_list(values: Any) -> list[Any]:
    if getattr(values, "shape", ())[1:] == (1,):  # shaped [N, 1]
        values = np.asarray(values)[:, 0]
    return values.tolist() if hasattr(values, "tolist") else list(values)
