"""The container for each archive. Those of local files are kept, with their indexes."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence

from tau_probe.core.image_ref import ImageRef
from .base import Container
from .parquet import ParquetContainer
from .tar import TarContainer
from .zip import ZipContainer

# Bounds on memory. Beyond either, the index that was used longest ago is dropped.
_MAX_ARCHIVES_KEPT = 1024
_MAX_MEMBERS_KEPT = 500_000
# Counting a tar file means visiting every header, which must not hold up a large job's start.
_MAX_TAR_BYTES_COUNTED = 1 << 30

_Stamp = tuple[int, int, int, int]
_kept: OrderedDict[str, tuple[_Stamp, Container]] = OrderedDict()
_lock = threading.Lock()


def new_container(ref: ImageRef) -> Container:
    """For streaming. Its images' paths start with `ref.file` as it is spelled."""
    name = ref.file.lower()
    if name.endswith(".parquet"):
        return ParquetContainer(ref.whole_file())
    if name.endswith(".zip"):
        return ZipContainer(ref.whole_file())
    return TarContainer(ref.whole_file())


def container_of(ref: ImageRef) -> Container:
    """For random access. A local archive keeps its container until its file changes."""
    if ref.is_remote:
        return new_container(ref)
    archive = ref.whole_file().absolute()
    try:
        status = os.stat(archive.file)
    except (OSError, ValueError):  # Reading it will report why.
        return new_container(ref)
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with _lock:
        if archive.file not in _kept or _kept[archive.file][0] != stamp:
            _make_room()
            _kept[archive.file] = stamp, new_container(archive)
        _kept.move_to_end(archive.file)
        return _kept[archive.file][1]


def _make_room() -> None:
    members = sum(len(container.members) for _, container in _kept.values())
    while len(_kept) >= _MAX_ARCHIVES_KEPT or members > _MAX_MEMBERS_KEPT:
        _, (_, oldest) = _kept.popitem(last=False)
        members -= len(oldest.members)
        if not _kept:  # Another thread may have finished an index since the sum was taken.
            break


def count_images(archives: Sequence[ImageRef]) -> int | None:
    """How many images the archives hold, or None if their indexes cannot cheaply tell."""
    if any(archive.is_remote or not os.path.isfile(archive.file) for archive in archives):
        return None
    containers = [container_of(archive) for archive in archives]
    tars = [each.archive.file for each in containers if isinstance(each, TarContainer)]
    if sum(map(os.path.getsize, tars)) > _MAX_TAR_BYTES_COUNTED:
        return None
    count = 0
    while containers:  # Popped, so that only the indexes that are kept stay in memory.
        container = containers.pop()
        container.can_seek()
        # An empty or damaged archive is left to the stream, which says what it found.
        if not container.members or container.damage:
            return None
        count += len(container.members)
    return count
