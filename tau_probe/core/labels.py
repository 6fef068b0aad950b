"""One spelling for each label and group, whatever it arrives in."""

import datetime
import functools
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from .errors import TauProbeError

_UNLABELLED = ("", "-1")  # scikit-learn and Hugging Face both write -1 for an unknown class.
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")  # spaces of no width, which pasted text brings
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]+(e\+[0-9]{2})?")
_LIST_ENTRY = re.compile(r"""'[^']*'|"[^"]*"|[^\s,]+""")
_QUOTED_OR_NUMBER = re.compile(r"""'.*'|".*"|-?[0-9][0-9.]*""")
_TEXTS_KEPT = 1 << 15  # Labels repeat, so each is worked out once. This bounds the memory for that.


class LabelError(TauProbeError):
    """The images can be read, but their labels do not give one class for each."""


class StoredName(str):
    """A class name that a probe holds. It is never respelled, as that would rename the class."""

    __slots__ = ()


def normalise_label(value: Any, where: str = "") -> str | None:
    """The class that a label of any type names, or None. `where` is its place, for messages.

    Examples:
        >>> [normalise_label(each) for each in (1.0, "1.0", [1], "01", " big  cat", -1, "")]
        ['1', '1', '1', '01', 'big cat', None, None]
    """
    if isinstance(value, StoredName):
        return value
    try:
        return _label_in_text(value if isinstance(value, str) else _one_label(value))
    except LabelError as error:
        raise LabelError(f"{where}: the label {error}" if where else f"A label {error}") from None


def normalise_labels(values: Any) -> list[str | None]:
    """One label for each row of a list or an array. One-hot rows give their column's number."""
    rows = as_list(values)
    if rows and all(map(_is_one_hot, rows)):
        names = list(getattr(values, "columns", range(max(map(len, rows)))))
        rows = [names[as_list(row).index(1)] if 1 in row else None for row in rows]
    return [normalise_label(row) for row in rows]


def normalise_groups(values: Any) -> list[str]:
    """Groups that differ only in case are one group, which takes its first spelling."""
    spellings: dict[str, str] = {}
    groups = (plain_text(cell_text(value)) for value in as_list(values))
    return [spellings.setdefault(group.casefold(), group) for group in groups]


def as_stored(labels: Iterable[str | None], classes: Iterable[str]) -> list[str | None]:
    """Normalised labels, spelled as the `classes` of a probe or a model that they name."""
    names = list(map(StoredName, classes))
    spellings: dict[str | None, str] = {plain_text(name): name for name in names}
    spellings |= {name: name for name in names}  # A probe may hold both `1` and `1.0`.
    return [spellings.get(label, label) for label in labels]


@functools.lru_cache(_TEXTS_KEPT)
def plain_text(text: str) -> str:
    """Without the differences that come from the program that saved it."""
    text = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())
    if text.lower() in ("true", "false"):
        return text.capitalize()
    # pandas saves a column of integers as floats if it has a gap.
    if _DECIMAL.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def cell_text(value: Any) -> str:
    """A cell of any type as text. None, NaN and pandas' NA give ""."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Tensor | np.generic):
        value = value.item()
    # NaN is unequal to itself, and comparing NA gives NA.
    if value is None or (value == value) is not True:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value)


def as_list(values: Any) -> list[Any]:
    """The rows of a list, an array, a tensor or a pandas object. [N, 1] counts as [N]."""
    if hasattr(values, "columns"):
        values = np.asarray(values)
    rows = values.tolist() if hasattr(values, "tolist") else list(values)
    return [row[0] for row in rows] if getattr(values, "shape", ())[1:] == (1,) else rows


def _is_one_hot(row: Any) -> bool:
    """A row of zeros counts, and is unlabelled."""
    is_vector = isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1
    if not is_vector or len(row) < 2:
        return False
    cells = as_list(row)
    return cells.count(1) <= 1 and cells.count(0) + cells.count(1) == len(cells)


def _one_label(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | set) and len(value) <= 1:
        return _one_label(next(iter(value), None))
    if isinstance(value, list | tuple | set | dict):
        raise _several(value)
    if isinstance(value, Image):  # such as a segmentation data set's target
        raise LabelError("is a picture, and an image has one class. Give the images alone.")
    text = cell_text(value)
    if text and isinstance(value, datetime.date | datetime.time):
        raise LabelError(f"is a date ({value}). Store one label as text.")
    return text


@functools.lru_cache(_TEXTS_KEPT)
def _label_in_text(text: str) -> str | None:
    if "\n" in text.strip():
        raise LabelError(f"spans lines ({text[:40]!r}). Store one label as text.")
    label = plain_text(text)
    entries = _list_entries(label)
    if len(entries) > 1:
        raise _several(label)
    if entries != [label]:
        return _label_in_text(entries[0]) if entries else None
    return None if label in _UNLABELLED else label


def _list_entries(text: str) -> list[str]:
    """The entries of a list that was saved as text. Any other text, such as `[other]`, is one."""
    brackets, inside = text[:1] + text[-1:], text[1:-1]
    if brackets in ("[]", "()", "{}"):
        entries = _LIST_ENTRY.findall(inside)
        if all(map(_QUOTED_OR_NUMBER.fullmatch, entries)) or (brackets == "[]" and "," in inside):
            return [entry.strip("'\"") for entry in entries]
    parts = [part for part in text.split("|") if part]
    return parts if len(parts) > 1 else [text]


def _several(value: object) -> LabelError:
    return LabelError(
        f"is a list ({str(value)[:80]}), and an image has one class. Store one label as text."
    )
