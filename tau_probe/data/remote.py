"""Opening and listing `s3://` and other fsspec URLs as local paths are."""

import gzip
import os
import posixpath
import stat
import tarfile
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import urlsplit

from tau_probe.core.errors import ImageError, TauProbeError, brief
from .folders import has_image_suffix, is_hidden, reason_to_pass_over
from .items import MAX_FILE_BYTES, Item, is_archive, is_url, size_error
from .urls import SignedUrl, full_url, is_web, without_secrets

MAX_READS_AT_ONCE = 256
RETRY_WAITS = (0.2, 1.0)  # seconds before the second and the third attempt
_LASTING = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, TauProbeError),
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError),
)


def open_file(path: str) -> IO[bytes]:
    if is_url(path):
        filesystem, inner = _filesystem(path)
        return filesystem.open(inner, "rb")
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a named pipe would wait for ever.
        raise ImageError("not a regular file")
    return open(path, "rb")


def read_bytes(path: str) -> bytes:
    """A whole file. A failure that may pass is tried again; one that stays is an ImageError."""
    waits = iter(RETRY_WAITS)
    while True:
        try:
            return _read_once(path)
        except ImageError:
            raise
        except Exception as error:  # Each remote file system has its own error types.
            if not worth_retrying(error, waits):
                raise ImageError(f"cannot read the file: {reason(error)}") from error


def worth_retrying(error: Exception, waits: Iterator[float]) -> bool:
    """If so, it has waited by the time that it returns."""
    refused = getattr(error, "status", None) in (400, 401, 403, 404, 410, 416)
    if refused or isinstance(error, _LASTING) or (wait := next(waits, None)) is None:
        return False
    time.sleep(wait)
    return True


def reason(error: Exception) -> str:
    if status := getattr(error, "status", None):
        return f"HTTP {status}" + " (access is denied, or the link has expired)" * (status == 403)
    if isinstance(error, FileNotFoundError):
        return error.strerror or "not found"
    return without_secrets(brief(error))


def _read_once(path: str) -> bytes:
    if is_url(path):  # One request: opening the file would first ask for its size.
        filesystem, inner = _filesystem(path)
        content = filesystem.cat_file(inner, start=0, end=MAX_FILE_BYTES + 1)
        if problem := size_error(len(content)):
            raise ImageError(problem)
        return content
    with open_file(path) as file:
        if problem := size_error(os.fstat(file.fileno()).st_size):
            raise ImageError(problem)
        return file.read()


def is_one_web_file(url: str) -> bool:
    """A web server lists no files, so such an address is taken at its word."""
    if not is_web(url):
        return False
    named = has_image_suffix(url) or is_archive(url)
    return isinstance(url, SignedUrl) or "?" in url or (named and "*" not in urlsplit(url).path)


def walk_url(url: str, passed_over: Counter[str]) -> Iterator[tuple[Item, str]]:
    """Yield the images and archives at a URL: one file, a prefix or a `*` pattern.

    Each comes with its path below the prefix, or below the last folder before the first `*`.
    """
    filesystem, inner = _filesystem(url)
    try:
        found = (filesystem.glob if "*" in inner else filesystem.find)(inner, detail=True)
    except Exception as error:  # Each file system has its own error types.
        raise TauProbeError(f"Cannot list {url}: {reason(error)}.") from error
    if not found and is_archive(url) and "*" not in inner:
        raise TauProbeError(f"{url} does not exist.")
    top = posixpath.dirname(inner.partition("*")[0]) if "*" in inner else inner
    prefix = top.rstrip("/") + "/"
    for name, about in sorted(found.items()):
        relative = name.removeprefix(prefix) if name.startswith(prefix) else os.path.basename(name)
        wanted_archive = is_archive(name) and not any(map(is_hidden, relative.split("/")))
        if not wanted_archive and (why := reason_to_pass_over(relative)):
            passed_over[why] += 1
            continue
        size = None if wanted_archive else about.get("size")
        error_known = "empty file" if size == 0 and not is_web(url) else size_error(size or 0)
        folder, slash, _ = relative.partition("/")
        path = filesystem.unstrip_protocol(name)
        yield Item(path, folder if slash else None, error=error_known), relative


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    scheme = url.partition("://")[0]
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in ("s3", "s3a"):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": MAX_READS_AT_ONCE, **configured}
    elif isinstance(url, SignedUrl):
        options["encoded"] = True  # Quoting it afresh would break the signature.
    try:
        # Not url_to_fs: it reads `::` in a name as a chain of file systems.
        filesystem = fsspec.filesystem(scheme, **options)
    except (ImportError, ValueError) as error:
        hint = " Install tau-probe[s3]." if url.startswith(("s3", "http")) else ""
        raise TauProbeError(f"Cannot open {url}: {brief(error)}.{hint}") from error
    return filesystem, full_url(url) if is_web(url) else fsspec.core.strip_protocol(url)
