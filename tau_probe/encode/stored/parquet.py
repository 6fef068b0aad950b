"""Embeddings as one Parquet file, or a folder of `part-*.parquet` files."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, replacing
from tau_probe.core.rows import COLUMNS, Rows
from tau_probe.data.tables.paths import PathWriter, locate_all, portable
from tau_probe.encode.pipeline import Chunk
from .base import ROWS_PER_CHUNK, StoredEmbeddings

# Keys in a file's metadata: its description, and the shape of one row of each output.
_ABOUT = b"tau_probe"
_SHAPES = b"tau_probe_shapes"
JOB_FILE = "_job.json"  # marks a folder of parts


def read_job(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / JOB_FILE).read_bytes()))
    except (ValueError, TypeError) as error:
        raise TauProbeError(f"{folder / JOB_FILE} is damaged: {brief(error)}.") from error


def embedding_files(path: str) -> list[str]:
    """The Parquet files at `path` if they hold embeddings, else none."""
    if os.path.isfile(os.path.join(path, JOB_FILE)):
        if not read_job(Path(path)).get("complete"):
            raise TauProbeError(f"The job that writes {path} has not finished. Run it again.")
        files = sorted(map(str, Path(path).glob("part-*.parquet")))
    else:
        files = [path] if path.lower().endswith(".parquet") and os.path.isfile(path) else []
    if not files:
        return []
    import pyarrow.parquet as pq

    try:
        return files if _ABOUT in (pq.read_schema(files[0]).metadata or {}) else []
    except (OSError, ValueError):
        return []  # The table reader says what is wrong with it.


class ParquetEmbeddings(StoredEmbeddings):
    def __init__(self, name: str, files: list[str]) -> None:
        import pyarrow.parquet as pq

        self.name, self._files = name, files
        self._describe(pq.read_schema(files[0]).metadata[_ABOUT])

    def count(self) -> int:
        import pyarrow.parquet as pq

        try:
            return sum(pq.read_metadata(file).num_rows for file in self._files)
        except (OSError, ValueError) as error:
            raise TauProbeError(f"Cannot read {self.name}: {brief(error)}.") from error

    def chunks(self, outputs: Collection[str], *, labelled: bool) -> Iterator[Chunk]:
        import pyarrow.parquet as pq

        wanted = [name for name in COLUMNS if labelled or name != "label"]
        for file in self._files:
            try:
                with pq.ParquetFile(file, pre_buffer=False) as table:
                    stored = json.loads(table.schema_arrow.metadata[_SHAPES])
                    shapes = {name: shape for name, shape in stored.items() if name in outputs}
                    texts = [name for name in wanted if name in table.schema_arrow.names]
                    for batch in table.iter_batches(
                        ROWS_PER_CHUNK, columns=[*texts, "error", *shapes]
                    ):
                        yield self._chunk(batch, shapes, os.path.dirname(file))
            except (OSError, ValueError, KeyError) as error:
                raise TauProbeError(f"Cannot read {file}: {brief(error)}.") from error

    def _chunk(self, batch: Any, shapes: dict[str, list[int]], folder: str) -> Chunk:
        texts = {name: batch[name].to_pylist() for name in batch.schema.names if name not in shapes}
        texts["path"] = locate_all(texts["path"], folder)
        good = [row for row, error in enumerate(texts["error"]) if not error]
        numbers = {
            name: batch[name].flatten().to_numpy().reshape(-1, *shape)
            for name, shape in shapes.items()
        }
        rows = Rows.from_columns(batch.num_rows, texts)[good]
        embeddings = Embeddings.of(numbers.pop("features"), rows, numbers, self.backbone)
        return Chunk(texts["path"], texts["error"], embeddings)


def write_parquet(path: PathLike, chunks: Iterable[Chunk], about: str) -> None:
    """An unreadable image has its `error`, and empty lists for its numbers."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    relative = PathWriter(Path(path).parent)
    with replacing(path) as scratch, ExitStack() as stack:
        writer = None
        for chunk in chunks:
            part = chunk.embeddings
            good = np.array([not error for error in chunk.errors], bool)
            columns = {"path": pa.array([portable(relative(p)) for p in chunk.paths], pa.string())}
            # Each row's place among the readable ones. An unreadable row takes nulls.
            places = pa.array(good.cumsum() - 1, mask=~good)
            for name, values in part.rows.columns.items():
                if name != "path":
                    columns[name] = pa.array(values, pa.string()).take(places)
            columns["error"] = pa.array(chunk.errors, pa.string())
            shapes = {name: list(value.shape[1:]) for name, value in part.outputs.items()}
            for name, value in part.outputs.items():
                offsets = np.r_[0, good.cumsum()] * value.shape[1:].numel()
                columns[name] = pa.ListArray.from_arrays(offsets, value.numpy().ravel())
            table = pa.table(columns, metadata={_ABOUT: about, _SHAPES: json.dumps(shapes)})
            if writer is None:
                writer = pq.ParquetWriter(scratch, table.schema, use_dictionary=False)
                stack.enter_context(writer)
            writer.write_table(table)
