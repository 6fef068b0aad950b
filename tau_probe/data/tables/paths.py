"""How an image's path is spelled in a table, and found again from that spelling."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote, unquote

from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike
from tau_probe.core.image_ref import ImageRef, is_url
from tau_probe.core.spellings import is_text
from tau_probe.data.folders import has_image_suffix
from tau_probe.data.urls import parse_given

_ESCAPED = "bytes:"  # Parquet text must be UTF-8, so other file names are percent-encoded after it.
# A table's rows tend to share folders, so each is resolved once. These bound the memory for that.
_FOLDER_NAMES_KEPT = 1024
_FOLDER_LISTINGS_KEPT = 64


class PathWriter:
    """Spell paths relative to a folder."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = os.path.abspath(folder)
        self._relative_folder = functools.lru_cache(_FOLDER_NAMES_KEPT)(self._from_table)

    def __call__(self, path: str) -> str:
        if not path or is_url(path):
            return path
        ref = ImageRef.parse(path)
        folder, name = os.path.split(ref.file)
        relative = self._relative_folder(folder) + name
        # With `./` before it, a name is not taken for a formula, an escape or padding.
        if relative.startswith((*"=+-@' \t\r", _ESCAPED)):
            relative = f"./{relative}"
        return str(ImageRef(relative, ref.member, ref.frame, ref.box))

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
        self._images_in = functools.lru_cache(_FOLDER_LISTINGS_KEPT)(_images_by_stem)

    def __call__(self, cell: str, where: str) -> ImageRef:
        ref = locate_ref(cell, self._folder)
        if has_image_suffix(ref.member or ref.file) or ref.is_remote or os.path.isfile(ref.file):
            return ref
        folder, stem = os.path.split(locate(cell.strip().replace("\\", "/"), self._folder))
        names = self._images_in(folder).get(unicodedata.normalize("NFC", stem), [])
        if len(names) > 1:
            raise TauProbeError(f"{where}: {stem} could be {some(names)}. Give its extension.")
        return ImageRef(os.path.join(folder, names[0])) if names else ref


def _images_by_stem(folder: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    with suppress(OSError, ValueError):
        for name in sorted(filter(has_image_suffix, os.listdir(folder or "."))):
            found[unicodedata.normalize("NFC", os.path.splitext(name)[0])].append(name)
    return found


def portable(path: str) -> str:
    """The path as valid UTF-8. `locate` undoes it."""
    return path if is_text(path) else _ESCAPED + quote(path, errors="surrogateescape")


def locate(cell: str, folder: PathLike, *, as_typed: bool = True) -> str:
    """The path that a cell names, from the working folder."""
    return str(locate_ref(cell, folder, as_typed=as_typed))


def locate_all(cells: Iterable[str], folder: PathLike) -> list[str]:
    """Undo `PathWriter` on a stored column. A row with no path keeps none."""
    return [locate(cell, folder, as_typed=False) if cell else "" for cell in cells]


def locate_ref(cell: str, folder: PathLike, *, as_typed: bool = True) -> ImageRef:
    """The image that a cell names, in a table whose paths start from `folder`.

    With `as_typed`, a file that is missing as spelled is also sought without outer spaces, with
    forward slashes, and in the other Unicode form, as macOS and Linux differ there.
    """
    if cell.startswith(_ESCAPED):
        cell = unquote(cell.removeprefix(_ESCAPED), errors="surrogateescape")
    if is_url(cell.strip()):
        return parse_given(cell.strip())
    ref = ImageRef.parse(cell, folder=folder)
    file = ref.file
    path = _joined(folder, file)
    if as_typed and file.startswith("~/") and not os.path.lexists(path):
        path = os.path.expanduser(file)
    if as_typed and not os.path.lexists(path):
        tidy = file.strip().replace("\\", "/")
        forms = (tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy))
        path = next(filter(os.path.lexists, (_joined(folder, form) for form in forms)), path)
    return ImageRef(path, ref.member, ref.frame, ref.box)


def _joined(folder: PathLike, file: str) -> str:
    if file.startswith(".."):  # The system follows `..` from where a linked folder really is.
        folder = _real(folder)
    return os.path.normpath(os.path.join(folder, file))


def _real(folder: PathLike) -> PathLike:
    real = os.path.realpath(folder)
    return folder if real == os.path.abspath(folder) else real
