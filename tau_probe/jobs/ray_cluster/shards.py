"""Cutting a pool into shards, and the folder of Parquet parts that they become."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import check_writable, write_text
from tau_probe.core.image_ref import ImageRef
from tau_probe.data.file_list import to_json
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source
from tau_probe.encode.stored.parquet import JOB_FILE, read_job
from tau_probe.encode.threads import batched

IMAGES_A_SHARD = 1024  # a round number, not tuned


def shards(source: Source, size: int) -> Iterator[dict[str, str]]:
    """Each archive is a shard. A part's name follows from its files, so a changed one is redone."""

    def groups() -> Iterator[list[Item]]:
        for archives, items in groupby(source.files(), lambda item: item.is_archive):
            yield from batched(items, 1 if archives else size)

    for number, group in enumerate(groups()):
        group = [replace(item, path=absolute(item.path)) for item in group]
        described = json.dumps([_described(item) for item in group])
        digest = hashlib.sha256(described.encode()).hexdigest()
        yield {"part": f"part-{number:07d}-{digest[:16]}.parquet", "items": to_json(group)}


def is_finished(part: Path) -> bool:
    """A part with a read that failed is done again: the store may have been down."""
    import pyarrow.parquet as pq

    if not part.exists():
        return False
    errors = pq.read_table(part, columns=["error"])["error"].to_pylist()
    return not any(error and error.startswith("cannot read") for error in errors)


def _described(item: Item) -> list[object]:
    """What a part depends on. It omits signatures, so a rerun with fresh links keeps its parts."""
    known = {name: value for name, value in item.values().items() if value}
    return [known, item.error, _size_and_time(item.ref)]


def _size_and_time(ref: ImageRef) -> tuple[int, int] | None:
    with suppress(OSError):
        if not ref.is_remote:
            found = os.stat(ref.file)
            return found.st_size, found.st_mtime_ns
    return None


def check_folder(out: Path, job: str) -> None:
    check_writable(out, folder=True)
    ours = (out / JOB_FILE).is_file() and read_job(out).get("job") == job
    if not ours and any(entry.name[0] != "." for entry in out.glob("*")):
        raise TauProbeError(
            f"{out} holds something else, or another job's parts. Choose another {argument('out')}."
        )


def mark(out: Path, job: str, *, complete: bool) -> None:
    write_text(out / JOB_FILE, json.dumps({"version": 1, "job": job, "complete": complete}))


def remove_stale(out: Path, current: Iterable[str]) -> None:
    """Remove the parts of an earlier listing of the pool, and what killed workers left behind."""
    found = {*out.glob("part-*.parquet"), *out.glob(".*.partial.parquet")}
    for path in found - {out / name for name in current}:
        path.unlink(missing_ok=True)
