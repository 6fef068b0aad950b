"""Label mistakes that would otherwise give a wrong answer in silence."""

import unicodedata

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError

from .table_reader import SAVE_AS_UTF8, is_text

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!"}


class Spellings:
    """Passes labels through, and stops at two that differ only in case or outer spaces."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, str]] = {JUNK: (JUNK, "the reserved label")}

    def __call__(self, raw: str | None, where: str) -> str | None:
        if raw is None or not raw.strip():
            return None
        if not is_text(raw):
            raise TauProbeError(f"{where}: the label {SAVE_AS_UTF8}, or rename the folder.")
        spelled = unicodedata.normalize("NFC", raw)
        label = spelled.strip()
        if label in _SPREADSHEET_ERRORS or "\n" in label:
            raise TauProbeError(
                f"{where}: the label {label[:40]!r} is a spreadsheet error or spans lines. Fix it."
            )
        first, first_where = self._seen.setdefault(label.casefold(), (spelled, where))
        if first != spelled:
            raise TauProbeError(
                f"The labels {first!r} ({first_where}) and {spelled!r} ({where}) differ only in "
                "case or outer spaces. Spell them alike, or give two classes distinct names."
            )
        return label


def check_class_folders(folder: str, classes: set[str], loose: str | None) -> None:
    """`classes` are the sub-folders that hold images; `loose` is an image outside them."""
    splits = sorted(name for name in classes if name.lower() in _SPLITS)
    # One such name among others may be a real class, as `train` is beside `bus` and `car`.
    if len(splits) > 1:
        raise TauProbeError(
            f"{folder} looks like a data set root: {' and '.join(splits)} would be taken for "
            f"classes. Pass one of them, such as {folder.rstrip('/')}/{splits[0]}. If they are "
            "classes, list the images in a table."
        )
    if classes and loose:
        raise TauProbeError(
            f"{folder} has loose images beside its class folders, such as {loose}. Move them "
            "into a class, or list the images in a table, where a label may be empty."
        )
