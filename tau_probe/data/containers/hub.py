"""Hugging Face's way of storing images and class labels, in Parquet or in a `Dataset`."""

import json
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

from tau_probe.core.embeddings import label_text
from tau_probe.core.errors import ImageError, TauProbeError
from tau_probe.data.folders import NOT_AN_IMAGE
from tau_probe.data.items import Item, is_url, join_member
from tau_probe.data.remote import read_bytes
from tau_probe.data.tables.paths import locate
from tau_probe.data.urls import concealed

UNLABELLED = ""  # as a label: the row says so itself, and must not take its folder's name
_PARQUET_BATCH_ROWS = 64


class LabelError(TauProbeError):
    """The images can be read, but not as having one class each."""


@dataclass(frozen=True)
class LabelColumn:
    where: str
    name: str
    classes: list[str] | None

    @classmethod
    def find(
        cls, where: str, columns: list[str], features: Mapping[str, Any]
    ) -> "LabelColumn | None":
        """`features` describes the columns, as `datasets.Features.to_dict` does."""
        classes = {
            name: about["names"]
            for name, about in features.items()
            if isinstance(about, dict) and "names" in about and name in columns
        }
        usual = [name for name in ("label", "labels") if name in columns]
        if not usual and len(classes) > 1:
            raise LabelError(
                f"{where} has several class columns: {', '.join(classes)}. Name one `label`."
            )
        name = next(iter([*usual, *classes]), None)
        return None if name is None else cls(where, name, classes.get(name))

    def of(self, row: Mapping[str, Any], *, hides: bool = True) -> str:
        """With `hides`, -1 stands for a hidden label, as in the hub's test splits."""
        value = row[self.name]
        if isinstance(value, list) and len(value) <= 1:
            value = value[0] if value else None
        if isinstance(value, list | dict):
            raise LabelError(f"{self.where}: `{self.name}` holds {value}, not one class an image.")
        if value == -1 and (hides or self.classes):
            return UNLABELLED
        if self.classes and isinstance(value, int):
            if not 0 <= value < len(self.classes):
                raise LabelError(f"{self.where}: the label {value} has no class name.")
            return self.classes[value]
        return label_text(value) or UNLABELLED


def image_column(schema: Any) -> str | None:
    """The Parquet column of encoded images: plain bytes, or Hugging Face's {bytes, path}."""
    import pyarrow as pa

    found = [
        column.name
        for column in schema
        if column.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0)
    ]
    return next((name for name in ("image", "img", *found) if name in found), None)


def parquet_items(
    path: str, file: IO[bytes], passed_over: Counter[str], *, labelled: bool
) -> Iterator[Item]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    schema = table.schema_arrow
    column = image_column(schema)
    if column is None:
        passed_over[NOT_AN_IMAGE] += 1
        return
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    labels = LabelColumn.find(path, schema.names, features) if labelled else None
    wanted = [name for name in (column, labels and labels.name, "group") if name in schema.names]
    batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=wanted, use_threads=False)
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        image = row[column]
        item = Item(
            join_member(path, str(number)),
            labels.of(row, hides=isinstance(image, dict)) if labels else None,
            group=label_text(row.get("group")) or "",
        )
        try:
            yield replace(item, content=_content(image, path))
        except ImageError as error:
            yield replace(item, error=str(error))


def _content(image: Any, table: str) -> bytes:
    content, named = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, "")
    if content is not None:
        return content
    if not named:
        raise ImageError("the row holds no image bytes")
    folder = posixpath.dirname(table)
    if is_url(table):
        path = concealed(named) if is_url(named) else f"{folder}/{named}"
    else:
        path = locate(named, folder)
    try:
        return read_bytes(path)
    except ImageError as error:
        raise ImageError(f"the row names {path}: {error}") from error
