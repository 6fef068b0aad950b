"""Images inside tar (WebDataset), zip and Parquet files, read in place and never unpacked."""

import json
import posixpath
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import IO, Any

from tau_probe.core.errors import ImageError, brief
from .folders import NOT_AN_IMAGE, reason_to_pass_over
from .items import Item, check_size, join_member
from .remote import open_file

_PARQUET_BATCH_ROWS = 64
_MAX_LABEL_BYTES = 1024

Member = tuple[str, int, Callable[[], bytes]]  # name, size, and how to read it


def read_archive(path: str, passed_over: Counter[str]) -> Iterator[Item]:
    """Yield each image with its bytes. Damage ends the archive with one error item."""
    try:
        with open_file(path) as file:
            if path.lower().endswith(".parquet"):
                yield from _parquet_items(path, file, passed_over)
            else:
                members = _zip_members if path.lower().endswith(".zip") else _tar_members
                yield from _member_items(path, members(file), passed_over)
    except Exception as error:  # tarfile, zipfile, zlib, pyarrow and fsspec share no error type.
        yield Item(path, error=f"cannot read the archive to its end: {brief(error)}")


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


def _tar_members(file: IO[bytes]) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode="r|*", bufsize=1 << 16) as tar:
        while (member := tar.next()) is not None:
            tar.members.clear()  # type: ignore[attr-defined]  # It would grow with the shard.
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, member.size, content.read


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, member.file_size, partial(archive.read, member)


def _member_items(
    path: str, members: Iterator[Member], passed_over: Counter[str]
) -> Iterator[Item]:
    # WebDataset stores a sample as neighbours that share a stem; `.cls` holds its label.
    for _, sample in groupby(members, key=lambda member: posixpath.splitext(member[0])[0]):
        images, label = [], None
        for name, size, read in sample:
            if name.endswith(".cls") and size <= _MAX_LABEL_BYTES:
                label = read().decode(errors="replace").strip()
            elif reason := reason_to_pass_over(name):
                passed_over[reason] += 1
            else:
                folder = posixpath.basename(posixpath.dirname(name)).removeprefix(".") or None
                item = Item(join_member(path, name), folder)
                try:
                    check_size(size)
                    images.append(replace(item, content=read()))
                except (ImageError, zipfile.BadZipFile, RuntimeError) as error:
                    images.append(replace(item, error=brief(error)))
        yield from (replace(item, label=label or item.label) for item in images)


def _parquet_items(path: str, file: IO[bytes], passed_over: Counter[str]) -> Iterator[Item]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    schema = table.schema_arrow
    column = image_column(schema)
    if column is None:
        passed_over[NOT_AN_IMAGE] += 1
        return
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = described.get("info", {}).get("features", {}).get("label", {}).get("names")
    columns = [column, "label"] if "label" in schema.names else [column]
    batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        content = row[column]["bytes"] if isinstance(row[column], dict) else row[column]
        label = row.get("label")
        if names and isinstance(label, int):
            label = names[label] if label >= 0 else None
        yield Item(
            join_member(path, str(number)),
            None if label is None else str(label),
            content=content,
            error="" if content is not None else "the row holds no image bytes",
        )
