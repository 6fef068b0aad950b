"""Embeddings as an .npz that `numpy.load` opens, read and written a chunk at a time."""

import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, replacing
from tau_probe.data.tables.paths import PathWriter, locate
from tau_probe.encode.pipeline import Chunk
from .base import ROWS_A_READ, TEXT_COLUMNS, StoredEmbeddings, one_label_a_row

_UNREADABLE = ("unreadable_path", "unreadable_error")


class _Array:
    """Reads the rows of one member in order, without holding them all."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._file = archive.open(f"{name}.npy")
        old = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        self.shape, column_major, self._dtype = read_header(self._file)
        if self._dtype.hasobject:
            raise ValueError(f"`{name}` is pickled; save it as an array of numbers or strings")
        if column_major and len(self.shape) > 1:
            raise ValueError(f"`{name}` is column-major; save numpy.ascontiguousarray({name})")

    def take(self, rows: int) -> np.ndarray:
        content = self._file.read(rows * math.prod(self.shape[1:]) * self._dtype.itemsize)
        values = np.frombuffer(content, self._dtype).reshape(-1, *self.shape[1:])
        return values.astype(str) if self._dtype.kind == "S" else values


class NpzEmbeddings(StoredEmbeddings):
    def __init__(self, path: str) -> None:
        self.name = path
        with self._opened() as (archive, names):
            if "features" not in names:
                raise ValueError("it has no `features` array")
            self._describe(_Array(archive, "about").take(1).item() if "about" in names else None)
            self._rows = _Array(archive, "features").shape[0]
            self._failed = (
                _Array(archive, _UNREADABLE[0]).shape[0] if _UNREADABLE[0] in names else 0
            )

    def count(self) -> int:
        return self._rows + self._failed

    def chunks(self, outputs: Collection[str]) -> Iterator[Chunk]:
        folder = os.path.dirname(self.name)
        with self._opened() as (archive, names):
            # A user's own file may name a column as Embeddings does: `paths`, `labels`, `groups`.
            fields = {n: field for name, field in TEXT_COLUMNS.items() for n in (name, field)}
            members = {fields.get(n, n): n for n in names if n in outputs or n in fields}
            members |= {field: name for name, field in TEXT_COLUMNS.items() if name in names}
            arrays = {field: _Array(archive, name) for field, name in members.items()}
            if uneven := [
                name for name, array in arrays.items() if array.shape[:1] != (self._rows,)
            ]:
                raise ValueError(f"`{uneven[0]}` and `features` differ in length")
            for _ in range(0, self._rows, ROWS_A_READ):
                part: dict[str, Any] = {
                    name: array.take(ROWS_A_READ) for name, array in arrays.items()
                }
                texts = {
                    n: one_label_a_row(part.pop(n)) for n in TEXT_COLUMNS.values() if n in part
                }
                spelled = map(str, texts.pop("paths", []))
                paths = [path and locate(path, folder, as_typed=False) for path in spelled]
                features = part.pop("features")
                yield Chunk.of(
                    Embeddings(features, paths, extras=part, backbone=self.backbone, **texts)
                )
            if self._failed:
                paths, errors = (
                    _Array(archive, n).take(self._failed).tolist() for n in _UNREADABLE
                )
                paths = [path and locate(path, folder, as_typed=False) for path in paths]
                yield Chunk(paths, errors, Embeddings.concatenate([]))

    @contextmanager
    def _opened(self) -> Iterator[tuple[zipfile.ZipFile, list[str]]]:
        try:
            with zipfile.ZipFile(self.name) as archive:
                yield archive, [name.removesuffix(".npy") for name in archive.namelist()]
        except (OSError, ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile) as error:
            raise TauProbeError(f"Cannot read {self.name}: {brief(error)}.") from error


def write_npz(path: PathLike, chunks: Iterable[Chunk], about: str) -> None:
    """An array's header needs its length, so each is spooled to disk until the end."""
    relative = PathWriter(Path(path).parent)
    with replacing(path) as scratch, ExitStack() as stack:

        def spool() -> IO[bytes]:
            return stack.enter_context(tempfile.TemporaryFile(dir=scratch.parent))

        texts = {name: spool() for name in (*TEXT_COLUMNS, *_UNREADABLE)}
        numbers: dict[str, tuple[IO[bytes], tuple[int, ...]]] = {}
        for chunk in chunks:
            part = chunk.embeddings
            failed = chunk.failures()
            columns: tuple[Iterable[str | None], ...] = (
                *(map(relative, part.paths), part.labels, part.hashes, part.picked, part.groups),
                *([relative(path) for path, _ in failed], [error for _, error in failed]),
            )
            for file, column in zip(texts.values(), columns, strict=True):
                file.writelines(json.dumps(text or "").encode() + b"\n" for text in column)
            for name, value in part.outputs.items() if len(part) else ():
                if name not in numbers:
                    numbers[name] = (spool(), tuple(value.shape[1:]))
                numbers[name][0].write(value.numpy().tobytes())
        with zipfile.ZipFile(scratch, "w") as archive:
            with _member(archive, "about", (), f"<U{len(about)}") as member:
                member.write(np.array(about).tobytes())
            for name, file in texts.items():
                _copy_texts(file, archive, name)
            for name, (file, shape) in numbers.items():
                rows = file.tell() // (4 * math.prod(shape))
                file.seek(0)
                with _member(archive, name, (rows, *shape), "<f4") as member:
                    shutil.copyfileobj(file, member)


def _member(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], kind: str) -> IO[bytes]:
    entry = zipfile.ZipInfo(f"{name}.npy")
    entry.compress_type = zipfile.ZIP_DEFLATED if "U" in kind else zipfile.ZIP_STORED
    member = archive.open(entry, "w", force_zip64=True)
    npy.write_array_header_1_0(member, {"descr": kind, "fortran_order": False, "shape": shape})
    return member


def _copy_texts(file: IO[bytes], archive: zipfile.ZipFile, name: str) -> None:
    file.seek(0)
    rows, longest = 0, 1
    for line in file:
        rows, longest = rows + 1, max(longest, len(line) - 3)  # Escapes only make it longer.
    file.seek(0)
    with _member(archive, name, (rows,), f"<U{longest}") as member:
        while lines := list(islice(file, ROWS_A_READ)):
            member.write(np.array(json.loads(b"[%s]" % b",".join(lines)), f"<U{longest}").tobytes())
