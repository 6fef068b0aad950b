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
from collections.abc import Callable, Iterator
from typing import IO, Any
from urllib.parse import urlsplit

from tau_probe.core.errors import ImageError, TauProbeError, brief
from tau_probe.core.image_ref import ImageRef, is_archive
from .folders import has_image_suffix, is_hidden, reason_to_pass_over
from .items import MAX_FILE_BYTES, Item, size_error
from .urls import is_web, request_url, without_secrets

MAX_READS_AT_ONCE = 256  # a bound on threads and connections
RETRY_WAITS = (0.2, 1.0)  # seconds before the second and the third attempt
# Failures that another attempt would only repeat.
_PERMANENT_STATUSES = (400, 401, 403, 404, 410, 416)
_PERMANENT_ERRORS = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    TauProbeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    ValueError,
)


def open_file(ref: ImageRef) -> IO[bytes]:
    """Open `ref.file`, whatever part of it the reference names."""
    if ref.is_remote:
        filesystem, inner = _filesystem(ref)
        return filesystem.open(inner, "rb")
    if not stat.S_ISREG(os.stat(ref.file).st_mode):  # Opening a named pipe would wait for ever.
        raise ImageError("not a regular file")
    return open(ref.file, "rb")


def read_bytes(ref: ImageRef) -> bytes:
    """The whole of `ref.file`."""
    return with_retries(lambda: _read_once(ref), "cannot read the file")


def with_retries(read: Callable[[], bytes], failure: str) -> bytes:
    """Retry a transient failure. Any other is an ImageError that starts with `failure`."""
    waits = iter(RETRY_WAITS)
    while True:
        try:
            return read()
        except ImageError:
            raise
        except Exception as error:  # Each remote file system has its own error types.
            if not wait_to_retry(error, waits):
                raise ImageError(f"{failure}: {reason(error)}") from error


def wait_to_retry(error: Exception, waits: Iterator[float]) -> bool:
    """Sleep for the next of `waits` and return True, unless it is time to give up."""
    status = getattr(error, "status", None)
    if status in _PERMANENT_STATUSES or isinstance(error, _PERMANENT_ERRORS):
        return False
    wait = next(waits, None)
    if wait is None:
        return False
    time.sleep(wait)
    return True


def reason(error: Exception) -> str:
    status = getattr(error, "status", None)
    if status == 403:
        return "HTTP 403 (access is denied, or the link has expired)"
    if status:
        return f"HTTP {status}"
    if isinstance(error, FileNotFoundError):
        return error.strerror or "not found"
    return without_secrets(brief(error))


def _read_once(ref: ImageRef) -> bytes:
    if ref.is_remote:  # One request: opening the file would first ask for its size.
        filesystem, inner = _filesystem(ref)
        content = filesystem.cat_file(inner, start=0, end=MAX_FILE_BYTES + 1)
        if problem := size_error(len(content)):
            raise ImageError(problem)
        return content
    with open_file(ref) as file:
        if problem := size_error(os.fstat(file.fileno()).st_size):
            raise ImageError(problem)
        return file.read()


def is_one_web_file(ref: ImageRef) -> bool:
    """Whether a web address names one file. It is judged by its look, with no request."""
    url = ref.file
    if not is_web(url):
        return False
    if "?" in url or request_url(ref) != url:
        return True
    return (has_image_suffix(url) or is_archive(url)) and "*" not in urlsplit(url).path


def walk_url(url: str, passed_over: Counter[str]) -> Iterator[tuple[Item, str]]:
    """Yield the images and archives at a URL: one file, a prefix or a `*` pattern.

    Each comes with its path below the prefix, or below the last folder before the first `*`.
    """
    filesystem, inner = _filesystem(ImageRef(url, url=url))
    try:
        find = filesystem.glob if "*" in inner else filesystem.find
        found = find(inner, detail=True)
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


def _filesystem(ref: ImageRef) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path to give it."""
    import fsspec

    url, requested = ref.file, request_url(ref)
    scheme = url.partition("://")[0]
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in ("s3", "s3a"):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": MAX_READS_AT_ONCE, **configured}
    elif requested != url:
        options["encoded"] = True  # Quoting it afresh would break the signature.
    try:
        # Not url_to_fs: it reads `::` in a name as a chain of file systems.
        filesystem = fsspec.filesystem(scheme, **options)
    except (ImportError, ValueError) as error:
        hint = " Install tau-probe[s3]." if url.startswith(("s3", "http")) else ""
        raise TauProbeError(f"Cannot open {url}: {brief(error)}.{hint}") from error
    return filesystem, requested if is_web(url) else fsspec.core.strip_protocol(url)
