"""Opening and listing `s3://` and other fsspec URLs as local paths are."""

import gzip
import os
import posixpath
import shutil
import stat
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any
from urllib.parse import urlsplit

from tau_probe.core.errors import ImageError, TauProbeError, brief, missing_extra
from tau_probe.core.image_ref import ImageRef, is_archive
from . import web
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


def open_file(ref: ImageRef, *, seeks: bool = True) -> IO[bytes]:
    """Open `ref.file`, whatever part of it the reference names.

    Without `seeks`, the caller reads it once from its start, which any web server allows.
    """
    if is_web(ref.file):
        return _open_seekable(ref) if seeks else _open_stream(ref)
    if ref.is_remote:
        filesystem, inner = _filesystem(ref)
        return filesystem.open(inner, "rb")
    if not stat.S_ISREG(os.stat(ref.file).st_mode):  # Opening a named pipe would wait for ever.
        raise ImageError("not a regular file")
    return open(ref.file, "rb")


def _open_stream(ref: ImageRef) -> IO[bytes]:
    filesystem, url = _filesystem(ref)
    # Any `size` spares the request that would ask for it. A stream does not use it.
    return filesystem.open(url, "rb", block_size=0, size=1)


def _open_seekable(ref: ImageRef) -> IO[bytes]:
    """Read by ranges. From a server that has none, download it to a temporary file."""
    filesystem, url = _filesystem(ref)
    try:
        file = filesystem.open(url, "rb")
    except FileNotFoundError as error:  # fsspec reports every failure as this, a 503 included.
        raise error.__cause__ or error from None
    try:
        file.seek(-1, os.SEEK_END)
        file.read(1)
    except ValueError:
        file.close()
        with _open_stream(ref) as stream, ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
            on_failure.pop_all()
    file.seek(0)
    return file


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
    if web.retry_after(error) is not None:  # The session has waited as long as it may.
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
    if web.retry_after(error) is not None:
        return f"HTTP {status} (the server is busy for over {web.MAX_RETRY_AFTER} seconds)"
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
    elif is_web(url):
        options["get_client"] = web.session
        options["encoded"] = requested != url  # Quoting it afresh would break the signature.
    try:
        # Not url_to_fs: it reads `::` in a name as a chain of file systems.
        filesystem = fsspec.filesystem(scheme, **options)
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and url.startswith(("s3", "http")):
            raise TauProbeError(missing_extra("s3", f"Opening {url}")) from error
        raise TauProbeError(f"Cannot open {url}: {brief(error)}.") from error
    return filesystem, requested if is_web(url) else fsspec.core.strip_protocol(url)
