"""Checks on the spelling of labels, since a misspelled label would become a class of its own."""

import re
from typing import Any

from .embeddings import JUNK
from .errors import TauProbeError
from .labels import normalise_label

SAVE_AS_UTF8 = "is not UTF-8 text: save the table as “CSV UTF-8”"
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!"}


class Spellings:
    """Call it on each label to normalise it. Two that differ only in case are an error.

    `where` names the label's place, for messages. A blank label gives None.
    """

    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, str]] = {JUNK: (JUNK, "the reserved label")}

    def __call__(self, raw: Any, where: str) -> str | None:
        label = normalise_label(raw, where)
        if label is None:
            return None
        if not is_text(label):
            raise TauProbeError(f"{where}: the label {SAVE_AS_UTF8}, or rename the folder.")
        if label in _SPREADSHEET_ERRORS:
            raise TauProbeError(f"{where}: the label {label!r} is a spreadsheet error. Fix it.")
        # Not casefold, which would make one word of Masse and Maße.
        first, first_where = self._seen.setdefault(label.lower(), (label, where))
        if first != label:
            raise TauProbeError(
                f"The labels {first!r} ({first_where}) and {label!r} ({where}) differ only in "
                "case. Spell them alike, or give two classes distinct names."
            )
        return label


def is_text(cell: str) -> bool:
    """False if the cell held bytes that are not UTF-8, which Python reads as lone surrogates."""
    return cell.isascii() or not re.search("[\udc80-\udcff]", cell)
