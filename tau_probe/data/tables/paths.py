"""How an image's path is spelled in a table, and found again from that spelling."""

import functools
import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from urllib.parse import quote, unquote

from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike
from tau_probe.core.spellings import is_text
from tau_probe.data.folders import has_image_suffix
from tau_probe.data.items import is_url, join_member, split_member
from tau_probe.data.urls import concealed

_ESCAPED = "bytes:"  # Parquet text must be UTF-8, so other file names are percent-encoded after it.


class PathWriter:
    """Spell paths relative to a folder."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = os.path.abspath(folder)
        self._relative_folder = functools.lru_cache(1024)(self._from_table)

    def __call__(self, path: str) -> str:
        if not path or is_url(path):
            return path
        file, member = split_member(path)
        folder, name = os.path.split(file)
        relative = self._relative_folder(folder) + name
        # Keeps a name from reading as a formula, an escape or padding, and it still opens.
        if relative.startswith((*"=+-@' \t\r", _ESCAPED)):
            relative = f"./{relative}"
        return join_member(relative, member)

    def _from_table(self, folder: str) -> str:
        try:
            relative = os.path.relpath(folder or ".", self._folder)
            if relative.startswith(".."):
                # The system follows `..` from where a linked folder really is.
                relative = os.path.relpath(folder or ".", os.path.realpath(self._folder))
        except ValueError:  # another drive on Windows
            relative = os.path.abspath(folder)
        return "" if relative == "." else relative.replace(os.sep, "/") + "/"


class PathFinder:
    """`locate` for the rows of one table, which may give an image's name without its extension."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = folder
        self._images_in = functools.lru_cache(64)(_images_by_stem)

    def __call__(self, cell: str, where: str) -> str:
        path = locate(cell, self._folder)
        if has_image_suffix(path) or is_url(path) or os.path.isfile(split_member(path)[0]):
            return path
        folder, stem = os.path.split(locate(cell.strip().replace("\\", "/"), self._folder))
        names = self._images_in(folder).get(unicodedata.normalize("NFC", stem), [])
        if len(names) > 1:
            raise TauProbeError(f"{where}: {stem} could be {some(names)}. Give its extension.")
        return os.path.join(folder, names[0]) if names else path


def _images_by_stem(folder: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    with suppress(OSError, ValueError):
        for name in sorted(filter(has_image_suffix, os.listdir(folder or "."))):
            found[unicodedata.normalize("NFC", os.path.splitext(name)[0])].append(name)
    return found


def portable(path: str) -> str:
    return path if is_text(path) else _ESCAPED + quote(path, errors="surrogateescape")


def locate(cell: str, folder: PathLike, *, as_typed: bool = True) -> str:
    """The path that a cell names.

    With `as_typed`, a file that is missing as spelled is also sought without outer spaces, with
    forward slashes, and in the other Unicode form, as macOS and Linux differ there.
    """
    if cell.startswith(_ESCAPED):
        cell = unquote(cell.removeprefix(_ESCAPED), errors="surrogateescape")
    if is_url(cell.strip()):
        return concealed(cell.strip())
    file, member = split_member(cell)
    path = _joined(folder, file)
    if as_typed and file.startswith("~/") and not os.path.lexists(path):
        path = os.path.expanduser(file)
    if as_typed and not os.path.lexists(path):
        tidy = file.strip().replace("\\", "/")
        forms = (tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy))
        path = next(filter(os.path.lexists, (_joined(folder, form) for form in forms)), path)
    return join_member(path, member)


def _joined(folder: PathLike, file: str) -> str:
    return os.path.normpath(os.path.join(_real(folder) if file[:2] == ".." else folder, file))


def _real(folder: PathLike) -> PathLike:
    real = os.path.realpath(folder)
    return folder if real == os.path.abspath(folder) else real
