"""Embeddings that already exist: in memory, in an .npz file, or in Parquet files."""

import json
import os
from collections.abc import Collection, Iterator
from typing import Any

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError
from .pipeline import Chunk

FORMAT, VERSION = "tau-probe-embeddings", 1
ROWS_A_READ = 2048


class StoredEmbeddings:
    name = "The features"
    backbone: dict[str, Any] | None = None
    label_problem: str | None = None  # why `embed` could not keep the labels

    def count(self) -> int:
        raise NotImplementedError

    def chunks(self, outputs: Collection[str]) -> Iterator[Chunk]:
        """Yield every row, with those of `outputs` that were stored."""
        raise NotImplementedError

    def _describe(self, about: str | bytes | None) -> None:
        """A user's own file, with features alone, has no description."""
        stored: dict[str, Any] = json.loads(about) if about else {"version": VERSION}
        if stored["version"] > VERSION:
            raise TauProbeError(f"{self.name} is from a newer tau-probe. Upgrade to read it.")
        self.backbone, self.label_problem = stored.get("backbone"), stored.get("label_problem")


class _InMemory(StoredEmbeddings):
    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings, self.backbone = embeddings, embeddings.backbone

    def count(self) -> int:
        return len(self._embeddings)

    def chunks(self, outputs: Collection[str]) -> Iterator[Chunk]:
        for start in range(0, self.count(), ROWS_A_READ):
            part = self._embeddings[start : start + ROWS_A_READ]
            part.extras = {name: value for name, value in part.extras.items() if name in outputs}
            yield Chunk.of(part)


def describe(backbone: dict[str, Any] | None, label_problem: str | None) -> str:
    about = {"format": FORMAT, "version": VERSION, "backbone": backbone}
    return json.dumps(about | {"label_problem": label_problem})


def open_stored(entry: Any) -> StoredEmbeddings | None:
    """None if the entry is not stored embeddings, and so is images."""
    if isinstance(entry, Embeddings):
        return _InMemory(entry)
    if not isinstance(entry, str):
        return None
    if entry.lower().endswith(".npz"):
        from .stored_npz import NpzEmbeddings

        return NpzEmbeddings(entry)
    from .stored_parquet import ParquetEmbeddings, embedding_files

    files = embedding_files(entry) if os.path.exists(entry) else []
    return ParquetEmbeddings(entry, files) if files else None
