"""Embeddings as a NumPy .npz file, which is read and written whole. Parquet streams instead."""

import os
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, replacing
from tau_probe.core.labels import as_list, normalise_labels
from tau_probe.core.rows import PLURALS, TABLE_COLUMNS, USER_COLUMNS, Rows
from tau_probe.data.tables.paths import PathWriter, locate_all
from tau_probe.data.unreadable import failures_in
from tau_probe.encode.pipeline import Chunk
from .base import ROWS_PER_CHUNK, StoredEmbeddings

_UNREADABLE_PATHS = "unreadable_path"
_UNREADABLE_ERRORS = "unreadable_error"

_Arrays = Mapping[str, np.ndarray]


class NpzEmbeddings(StoredEmbeddings):
    def __init__(self, path: str) -> None:
        self.name = path
        with self._opened() as file:
            if "features" not in file:
                raise ValueError("it has no `features` array")
            self._describe(_load(file, "about").item() if "about" in file else None)
            # A column has as many rows as the features, and is quicker to load.
            counted = next(iter(_column_names(file).values()), "features")
            self._count = len(_load(file, counted))
            if _UNREADABLE_PATHS in file:
                self._count += len(_load(file, _UNREADABLE_PATHS))

    def count(self) -> int:
        return self._count

    def chunks(self, outputs: Collection[str], *, labelled: bool) -> Iterator[Chunk]:
        folder = os.path.dirname(self.name)
        with self._opened() as file:
            numbers = {name: _load(file, name) for name in file if name in outputs}
            texts = {column: _load(file, name) for column, name in _column_names(file).items()}
            count = len(numbers["features"])
            if USER_COLUMNS in file:
                lines = _load(file, USER_COLUMNS).tobytes().decode().split("\n")
                texts[USER_COLUMNS] = np.array(lines, dtype=object)
            for name, array in (numbers | texts).items():
                if array.shape[:1] != (count,):
                    raise ValueError(f"`{name}` and `features` differ in length")
            failed, errors = [], []
            if _UNREADABLE_PATHS in file:
                failed = _load(file, _UNREADABLE_PATHS).tolist()
                errors = _load(file, _UNREADABLE_ERRORS).tolist()
        stored_labels = texts.pop("label", ())
        labels = normalise_labels(stored_labels) if labelled else []

        def embeddings_of(span: slice) -> Embeddings:
            columns = {name: as_list(array[span]) for name, array in texts.items()}
            columns["path"] = locate_all(map(str, columns.get("path", [])), folder)
            columns["label"] = labels[span]
            extras = {name: array[span] for name, array in numbers.items()}
            features = extras.pop("features")
            rows = Rows.from_columns(len(features), columns)
            return Embeddings.of(features, rows, extras, self.backbone)

        for start in range(0, count, ROWS_PER_CHUNK):
            yield Chunk.of(embeddings_of(slice(start, start + ROWS_PER_CHUNK)))
        if failed:  # With no rows but the same outputs, so that a writer sees one schema.
            yield Chunk(locate_all(failed, folder), errors, embeddings_of(slice(0)))

    @contextmanager
    def _opened(self) -> Iterator[_Arrays]:
        try:
            with open(self.name, "rb") as file:
                if not zipfile.is_zipfile(file):  # NumPy would take it for one array, or a pickle.
                    raise ValueError("it is cut off, or is not an .npz file")
                file.seek(0)
                with np.load(file, allow_pickle=False) as arrays:
                    yield arrays
        except MemoryError as error:
            raise TauProbeError(
                f"{self.name} does not fit in memory. Embed the images to a .parquet file, which "
                "is read a part at a time."
            ) from error
        except (
            OSError,
            ValueError,
            KeyError,
            TypeError,
            EOFError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise TauProbeError(f"Cannot read {self.name}: {brief(error)}.") from error


def _column_names(file: _Arrays) -> dict[str, str]:
    """The array that holds each column. A user's own file may say `paths` for `path`, and so on."""
    stored = set(file)
    return {
        column: column if column in stored else plural
        for column, plural in PLURALS.items()
        if column in TABLE_COLUMNS and (column in stored or plural in stored)
    }


def _load(file: _Arrays, name: str) -> np.ndarray:
    try:
        array = np.asarray(file[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"`{name}` is pickled; save it as an array of numbers or strings"
        ) from error
    return array.astype(str) if array.dtype.kind == "S" else array


def write_npz(path: PathLike, chunks: Iterable[Chunk], about: str) -> None:
    relative = PathWriter(Path(path).parent)
    parts, failures = [], []
    for chunk in chunks:
        parts.append(chunk.embeddings)
        failures += failures_in(chunk.paths, chunk.errors)
    embeddings = Embeddings.concatenate(parts)
    texts = {
        **embeddings.rows.columns,
        "path": [relative(each) for each in embeddings.paths],
        _UNREADABLE_PATHS: [relative(failed) for failed, _ in failures],
        _UNREADABLE_ERRORS: [error for _, error in failures],
    }
    arrays: dict[str, Any] = {"about": np.array(about)}
    # As lines of bytes, because an array of text would pad every row to the longest.
    if any(lines := texts.pop(USER_COLUMNS)):
        arrays[USER_COLUMNS] = np.frombuffer("\n".join(lines).encode(), np.uint8)
    for name, column in texts.items():
        arrays[name] = np.array([text or "" for text in column], dtype=str)
    for name, output in embeddings.outputs.items():
        arrays[name] = output.numpy()
    # Given a name, NumPy would add `.npz` to one that ends in `.NPZ`.
    with replacing(path) as scratch, open(scratch, "wb") as file:
        np.savez(file, **arrays)
