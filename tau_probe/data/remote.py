"""Opening and listing `s3://` and other fsspec URLs as local paths are."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from tau_probe.core.errors import TauProbeError, brief
from .folders import is_hidden, reason_to_pass_over
from .items import Item, is_archive, is_url


def open_file(path: str) -> IO[bytes]:
    if is_url(path):
        filesystem, inner = _filesystem(path)
        return filesystem.open(inner, "rb")
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a named pipe would wait for ever.
        raise OSError("not a regular file")
    return open(path, "rb")


def walk_url(url: str, passed_over: Counter[str]) -> Iterator[Item]:
    """Yield the images and archives at a URL: one file, a prefix or a `*` pattern."""
    filesystem, inner = _filesystem(url)
    try:
        found = filesystem.glob(inner) if "*" in inner else filesystem.find(inner)
    except Exception as error:  # Each file system has its own error types.
        raise TauProbeError(f"Cannot list {url}: {brief(error)}.") from error
    prefix = inner.rstrip("/") + "/"
    for name in sorted(found):
        relative = name.removeprefix(prefix) if name.startswith(prefix) else os.path.basename(name)
        wanted_archive = is_archive(name) and not any(map(is_hidden, relative.split("/")))
        if not wanted_archive and (reason := reason_to_pass_over(relative)):
            passed_over[reason] += 1
        else:
            folder, slash, _ = relative.partition("/")
            yield Item(filesystem.unstrip_protocol(name), folder if slash else None)


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        # Not url_to_fs: it reads `::` in a name as a chain of file systems.
        filesystem = fsspec.filesystem(url.partition("://")[0])
    except (ImportError, ValueError) as error:
        hint = " Install tau-probe[s3]." if url.startswith("s3") else ""
        raise TauProbeError(f"Cannot open {url}: {brief(error)}.{hint}") from error
    return filesystem, filesystem._strip_protocol(url)
