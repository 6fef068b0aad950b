"""Images in a Parquet file, as plain bytes or as Hugging Face stores them. A member is a row."""

import bisect
import functools
import json
import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import IO, Any

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import is_url
from tau_probe.core.rows import metadata_in
from tau_probe.data.folders import NOT_AN_IMAGE
from tau_probe.data.hub_columns import LabelColumn, image_column
from tau_probe.data.items import Item
from tau_probe.data.remote import open_file, read_bytes
from tau_probe.data.tables.paths import locate_ref
from tau_probe.data.urls import parse_given
from .base import NOT_IN_ARCHIVE, Container

# Bounds on memory.
_ROWS_PER_BATCH = 64
_STREAM_BUFFER_BYTES = 1 << 20
_MAX_ROW_GROUP_BYTES = 128 << 20
_ROW_GROUPS_KEPT = 2


class ParquetContainer(Container):
    """Parquet seeks to a row group, not a row, so the last row groups that were read are kept.

    A file whose row groups are too large to keep counts as one that cannot seek.
    """

    def _stream(self, file: IO[bytes], passed_over: Counter[str], labelled: bool) -> Iterator[Item]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pq.ParquetFile(file, pre_buffer=False, buffer_size=_STREAM_BUFFER_BYTES)
        schema = table.schema_arrow
        column = image_column(schema)
        if column is None:
            passed_over[NOT_AN_IMAGE] += 1
            return
        plain = (each.name for each in schema if not pa.types.is_nested(each.type))
        wanted = list(dict.fromkeys([column, *plain]))
        labels = self._label_column(schema) if labelled else None
        if labels and labels.name not in wanted:
            wanted.append(labels.name)
        batches = table.iter_batches(_ROWS_PER_BATCH, columns=wanted, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image = row[column]
            label = labels.of(row) if labels else None
            metadata = metadata_in(row, own=[column])
            item = Item.at(self.archive.of_member(str(number)), label=label, **metadata)
            try:
                yield replace(item, content=self._content(image))
            except ImageError as error:
                yield replace(item, error=str(error))

    def _label_column(self, schema: Any) -> LabelColumn | None:
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        return LabelColumn.find(self.archive.file, schema.names, features)

    def _build_index(self, file: IO[bytes]) -> bool:
        import pyarrow.parquet as pq

        table = pq.ParquetFile(file)
        self._footer, self._column = table.metadata, image_column(table.schema_arrow)
        if self._column is None:
            return False
        groups = [self._footer.row_group(n) for n in range(self._footer.num_row_groups)]
        self._first_rows = list(accumulate((group.num_rows for group in groups), initial=0))
        self.members = range(self._footer.num_rows)
        return all(group.total_byte_size <= _MAX_ROW_GROUP_BYTES for group in groups)

    def _read(self, member: str) -> bytes:
        row = int(member) if member.isdecimal() else -1
        if row not in self.members or str(row) != member:
            raise ImageError(NOT_IN_ARCHIVE)
        group = bisect.bisect_right(self._first_rows, row) - 1
        with self._lock:  # Otherwise threads that want one row group would each read it.
            images = _kept_row_group(self, group)
        return self._content(images[row - self._first_rows[group]].as_py())

    def read_row_group(self, group: int) -> Any:
        import pyarrow.parquet as pq

        with open_file(self.archive) as file:
            table = pq.ParquetFile(file, metadata=self._footer)
            return table.read_row_group(group, [self._column], use_threads=False)[self._column]

    def _content(self, image: Any) -> bytes:
        """A row holds its image's bytes, or else a path from this file's folder."""
        content, named = image, ""
        if isinstance(image, dict):
            content, named = image["bytes"], image.get("path") or ""
        if content is not None:
            return content
        if not named:
            raise ImageError("the row holds no image bytes")
        folder = posixpath.dirname(self.archive.file)
        if self.archive.is_remote:
            ref = parse_given(named if is_url(named) else f"{folder}/{named}")
        else:
            ref = locate_ref(named, folder)
        if ref.member or ref.region:
            raise ImageError(f"the row names {ref}, which is not a whole file")
        try:
            return read_bytes(ref)
        except ImageError as error:
            raise ImageError(f"the row names {ref}: {error}") from error


_kept_row_group = functools.lru_cache(_ROW_GROUPS_KEPT)(ParquetContainer.read_row_group)
