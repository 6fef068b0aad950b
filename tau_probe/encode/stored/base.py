"""Embeddings that already exist: in memory, in an .npz file, or in Parquet files."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.encode.pipeline import Chunk

FORMAT = "tau-probe-embeddings"
VERSION = 1
ROWS_PER_CHUNK = 2048  # a bound on the memory that scoring a chunk takes


class StoredEmbeddings:
    """`name` is what messages call them."""

    name = "The features"
    backbone: dict[str, Any] | None = None
    label_problem: str | None = None  # why `embed` could not keep the labels

    def count(self) -> int:
        raise NotImplementedError

    def chunks(self, outputs: Collection[str], *, labelled: bool) -> Iterator[Chunk]:
        """Yield every row, with those of `outputs` that were stored, and labels if `labelled`."""
        raise NotImplementedError

    def _describe(self, about: str | bytes | None) -> None:
        """Take in what `describe` wrote. A user's own file has no such description."""
        stored: dict[str, Any] = json.loads(about) if about else {"version": VERSION}
        if stored["version"] > VERSION:
            raise TauProbeError(f"{self.name} is from a newer tau-probe. Upgrade to read it.")
        self.backbone, self.label_problem = stored.get("backbone"), stored.get("label_problem")


class InMemory(StoredEmbeddings):
    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings, self.backbone = embeddings, embeddings.backbone

    def count(self) -> int:
        return len(self._embeddings)

    def chunks(self, outputs: Collection[str], *, labelled: bool) -> Iterator[Chunk]:
        for start in range(0, self.count(), ROWS_PER_CHUNK):
            part = self._embeddings[start : start + ROWS_PER_CHUNK]
            part.extras = {name: value for name, value in part.extras.items() if name in outputs}
            yield Chunk.of(part if labelled else replace(part, labels=[]))


def describe(backbone: dict[str, Any] | None, label_problem: str | None) -> str:
    about = {"format": FORMAT, "version": VERSION, "backbone": backbone}
    return json.dumps(about | {"label_problem": label_problem})
