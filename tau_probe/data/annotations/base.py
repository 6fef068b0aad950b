"""What the annotation formats share."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.data.boxes import GivenBox
from tau_probe.data.decode.orientation import Size
from tau_probe.data.items import size_error

CORRECTED = ".corrected"  # in the name of a corrected copy
_HEAD_BYTES = 4096

# By annotation file, and then by the box's id there: its new label, or None to remove it.
Changes = Mapping[str, Mapping[str, str | None]]


@dataclass
class AnnotatedImage:
    """`source` is its annotation file. With a `problem`, nothing of that file can be used."""

    path: str
    source: str
    boxes: list[GivenBox] = field(default_factory=list)
    declared: Size | None = None
    problem: str = ""
    is_predicted: bool = False  # by a detector


class Annotations(Protocol):
    """One annotation file, or one folder of them."""

    @property
    def original(self) -> Path:
        """The file or folder that a corrected copy goes beside."""

    def images(self, passed_over: Counter[str]) -> Iterator[AnnotatedImage]:
        """In the order of their paths."""

    def write_corrected(self, changes: Changes, out: Path) -> None:
        """Write a copy of `original` that differs only by `changes`."""


def read_file(path: str | Path) -> bytes:
    try:
        if not os.path.isfile(path):
            raise TauProbeError(f"{path} is missing, or not a regular file.")
        if problem := size_error(os.path.getsize(path)):
            raise TauProbeError(f"{path}: {problem}.")
        return Path(path).read_bytes()
    except OSError as error:
        raise TauProbeError(f"Cannot read {path}: {brief(error)}.") from error


def first_text(path: Path) -> str:
    """Enough of a file's start to tell its format. Empty if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                return file.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
    return ""


def read_text(path: str | Path) -> str:
    return read_file(path).decode("utf-8-sig", "surrogateescape")
